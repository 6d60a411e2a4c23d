//! Polls a waiter: finds its result, or when it should next be polled.

use std::task::Waker;

use super::{QueueUpdate, WaitQueue};
use crate::algorithm::ReadyTime;
use crate::outcome::{Denied, Grant, NEVER};
use crate::wait::QueueStore;
use crate::wait::entries::{Entry, WaitRequest, WaiterKind};
use crate::wait::lateness::MAX_LATENESS;

/// How often waiters poll while a remote reservation is in flight, in case its poller has stopped.
const PENDING_POLL_INTERVAL: u64 = 20_000_000;

/// After an estimate that was too early, a waiter sleeps at least this fraction of its wait so far.
const BACKOFF_DIVISOR: u64 = 4;

pub enum WaitProgress<T> {
    Finished(T),
    /// Poll again at this time, or when woken.
    SleepUntil(u64),
}

impl QueueUpdate<'_> {
    /// The time, and when `request` could be served after the older waiters.
    pub(super) fn estimate_ready_time(&self, request: &WaitRequest) -> (u64, ReadyTime) {
        let permits_ahead = self.state.waiting.count_permits_ahead(request.ticket);
        let (reserved_permits, due) = match (self.get_held_grant(), self.get_head()) {
            (Some((ticket, held)), _) if ticket < request.ticket => {
                (held.grant.get_permits(), held.due)
            }
            (_, Some(head)) if permits_ahead > 0 && head.awaited_queue.is_some() => {
                (0, head.wake_at)
            }
            _ => (0, 0),
        };
        let claim =
            self.find_delayed_claim(request.ticket, request.permits).filter(|_| permits_ahead == 0);
        let (permits_ahead, due) = claim
            .map_or((permits_ahead, due), |claim| (claim.request.permits.into(), claim.not_before));
        let queued_permits = u64::try_from(permits_ahead.saturating_sub(reserved_permits.into()))
            .unwrap_or(u64::MAX);
        let (now, ready_time) = self.store.get_ready_time(queued_permits, request.permits);
        (now, ready_time.merge_with(ReadyTime::new(due)))
    }

    /// Removes the older waiters that are not being polled. They keep their tickets, and join again
    /// when they are. Returns false if the poller must first yield, since after a stall of the whole
    /// runtime they are only next in line to run.
    pub(super) fn remove_overdue_entries(
        &mut self,
        request: &WaitRequest,
        can_yield: bool,
    ) -> bool {
        let ticket = request.ticket;
        let Some(head) = self.get_head().filter(|head| head.request.ticket < ticket) else {
            return true;
        };
        let now = self.store.read_time();
        let is_overdue =
            |entry: &Entry| entry.request.ticket < ticket && entry.get_overdue_time() <= now;
        // The queue grants a single head by itself, and only those behind it would be charged late.
        let is_blocked = is_overdue(head)
            && (head.is_joint()
                || can_yield && self.state.waiting.get_second().is_some_and(is_overdue));
        if !is_blocked {
            return true;
        }
        if !request.has_yielded {
            self.wake_first_waiters(1);
            self.wakers.extend(self.poller.map(|(_, waker)| waker.clone()));
            return false;
        }
        while let Some(head) = self.get_head().filter(|head| is_overdue(head)) {
            let (ticket, arrived_at) = (head.request.ticket, head.request.arrived_at);
            if !head.is_joint()
                && self.get_held_grant().is_some()
                && let Some(super::Stage::Held { grant, .. }) =
                    self.state.reservation.take().map(|reservation| reservation.stage)
            {
                let due = grant.due;
                self.finish_entry(ticket, Ok(grant.count_delay_from(arrived_at)), due);
            }
            self.remove_entry(ticket);
        }
        true
    }

    /// For an entry that has no grant: its estimated due time and when to poll it again, or the
    /// refusal if its timeout has passed.
    pub(super) fn plan_wake_up(&mut self, ticket: u64) -> Result<(u64, u64), Denied> {
        let waiting = &self.state.waiting;
        let (entry, head) = waiting.get_entry(ticket).zip(self.get_head()).expect("it is queued");
        let (now, ready_time) = self.estimate_ready_time(&entry.request);
        let (ready_at, permits_ahead) = (ready_time.ready_at, waiting.count_permits_ahead(ticket));
        let is_behind_joint = head.is_joint() && permits_ahead > 0;
        // The waiters ahead may be due at the deadline itself, and be polled a little after it.
        let allowance = match is_behind_joint && ready_at <= now {
            true => MAX_LATENESS,
            false => self.state.lateness.get_allowance(),
        };
        let expires_at = match permits_ahead {
            0 => NEVER,
            _ => entry.get_deadline().saturating_add(allowance + 1),
        };
        if now >= expires_at {
            self.remove_entry(ticket);
            self.advance_queue();
            return Err(ready_time.check_wait(now, 0).err().unwrap_or(Denied { wait: 0 }));
        }
        let mut wake_at = match (self.get_held_grant(), self.state.turn) {
            // The head wakes the next when it leaves, so this timer only finds one that is not polled.
            (held, _) if is_behind_joint && (held.is_some() || head.awaited_queue.is_some()) => {
                ready_at.saturating_add(MAX_LATENESS).max(head.get_overdue_time())
            }
            (Some((_, held)), _) => ready_at.max(held.due),
            (None, Some((_, turn_end))) if turn_end > now => ready_at.max(turn_end),
            (None, _) => ready_at.max(now + PENDING_POLL_INTERVAL),
        };
        if entry.wake_at <= now && permits_ahead > head.request.permits.into() {
            let waited = now.saturating_sub(entry.request.arrived_at);
            wake_at = wake_at.max(now + waited / BACKOFF_DIVISOR);
        }
        if wake_at <= now {
            wake_at = now + PENDING_POLL_INTERVAL;
        }
        self.get_entry_mut(ticket).wake_at = wake_at.min(expires_at);
        Ok((ready_at, wake_at.min(expires_at)))
    }

    /// Runs `poll` without waking the poller itself, and then registers its waker.
    pub(super) fn with_poller<T>(&mut self, poll: impl FnOnce(&mut Self) -> T) -> T {
        let (ticket, waker) = self.poller.expect("a waiter is being polled");
        let mut replaced = self.find_entry_or_claim(ticket).and_then(|entry| entry.waker.take());
        let result = poll(self);
        if let Some(entry) = self.find_entry_or_claim(ticket) {
            entry.waker =
                replaced.take_if(|old| old.will_wake(waker)).or_else(|| Some(waker.clone()));
        }
        self.dropped_waker = replaced;
        result
    }

    fn find_entry_or_claim(&mut self, ticket: u64) -> Option<&mut Entry> {
        self.state
            .waiting
            .get_entry_mut(ticket)
            .or_else(|| Some(&mut **self.state.claims.get_mut(&ticket)?))
    }

    fn poll_request(
        &mut self,
        request: &mut WaitRequest,
        can_yield: bool,
    ) -> WaitProgress<Result<Grant, Denied>> {
        let ticket = request.ticket;
        if matches!(request.kind, WaiterKind::Transfer { .. })
            && let Some((Ok(_), released_at)) = self.state.finished.get(&ticket)
            && self.store.read_time().saturating_sub(*released_at) > request.poll_timeout
            && let Some((Ok(grant), _)) = self.state.finished.remove(&ticket)
        {
            // A read or a write that was abandoned must not move its bytes on an old grant.
            request.poll_timeout = request.poll_timeout.saturating_mul(2);
            self.refund_finished(&grant);
        }
        if !self.state.finished.contains_key(&ticket) {
            if self.state.waiting.get_entry(ticket).is_none() {
                self.remove_blocked_entries(request);
                let (now, mut ready_time) = self.estimate_ready_time(request);
                if matches!(request.kind, WaiterKind::Transfer { .. }) {
                    ready_time.admitted_at = 0;
                }
                let entry = self.create_entry(request);
                if let Err(denied) =
                    ready_time.check_wait(now, entry.get_deadline().saturating_sub(now))
                {
                    return WaitProgress::Finished(Err(denied));
                }
                if !self.state.waiting.is_empty() {
                    self.state.last_shared_ticket = self.state.last_shared_ticket.max(Some(ticket));
                }
                self.state.waiting.insert_entry(entry);
            }
            request.has_yielded = !self.remove_overdue_entries(request, can_yield);
            if request.has_yielded {
                return WaitProgress::SleepUntil(if can_yield { NEVER } else { 0 });
            }
            self.advance_queue();
        }
        match (self.state.finished.remove(&ticket), self.get_held_grant()) {
            (Some((result, _)), _) => WaitProgress::Finished(result),
            (_, Some((holder, held))) if holder == ticket => WaitProgress::SleepUntil(held.due),
            _ => match self.plan_wake_up(ticket) {
                Ok((_, wake_at)) => WaitProgress::SleepUntil(wake_at),
                Err(denied) => WaitProgress::Finished(Err(denied)),
            },
        }
    }
}

impl WaitQueue {
    /// Polls a waiter for this limit alone. The first poll joins the queue, unless the waiters ahead
    /// leave no chance of being served in time. A thread that blocks cannot yield.
    pub fn poll_request(
        &self,
        store: &dyn QueueStore,
        request: &mut WaitRequest,
        waker: &Waker,
        can_yield: bool,
    ) -> WaitProgress<Result<Grant, Denied>> {
        self.update_queue(store, Some((request.ticket, waker)), |update| {
            update.with_poller(|update| update.poll_request(request, can_yield))
        })
    }
}
