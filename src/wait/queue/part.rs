//! One queue's side of the protocol in [`joint`](crate::wait::joint).

use std::task::Waker;

use super::{HeadReservation, QueueUpdate, Release, Stage, WaitQueue};
use crate::algorithm::ReadyTime;
use crate::outcome::{Denied, Grant, NEVER};
use crate::wait::QueueStore;
use crate::wait::entries::{Entry, QueueId, WaitRequest};

/// What a joint waiter asks of one queue.
#[derive(Clone, Copy)]
pub enum Intent {
    /// Changes nothing.
    Poll,
    /// Stands in the queue by its ticket, for a new reservation. `as_of` makes up for a late timer.
    Reserve { not_before: u64, as_of: Option<u64> },
    /// Waits in another queue until `due`, and leaves a claim here if that time is certain.
    Yield { awaited_queue: QueueId, due: u64, has_claim: bool },
}

#[derive(Clone, Copy, PartialEq)]
pub enum PartState {
    /// It has no turn here. `ready_time` is an estimate.
    Absent {
        has_older_waiter: bool,
    },
    /// Older waiters are ahead. `ready_time` is an estimate.
    Behind,
    /// It is the oldest, and a remote reply or the end of a suspension is outstanding.
    Pending,
    /// It is the oldest, after a reservation that could not be recalled.
    Next,
    /// It has a reservation. `ready_time` is 0 if the limit itself was ready by `not_before`.
    Held {
        due: u64,
        was_delayed: bool,
    },
    Refused(Denied),
}

#[derive(Clone, Copy)]
pub struct PartStatus {
    pub state: PartState,
    pub now: u64,
    pub ready_time: ReadyTime,
    pub not_before: u64,
    pub wake_at: u64,
    /// Due times that differ by no more count as equal, since a timer could not tell them apart.
    pub tolerance: u64,
    /// The most lateness that the queue makes up for.
    pub allowance: u64,
    /// Whether it has woken the waiter again, to let an overdue one run first.
    pub has_yielded: bool,
}

impl PartStatus {
    pub const UNKNOWN: Self = Self {
        state: PartState::Absent { has_older_waiter: false },
        now: 0,
        ready_time: ReadyTime::new(0),
        not_before: 0,
        wake_at: NEVER,
        tolerance: 0,
        allowance: 0,
        has_yielded: false,
    };
}

impl QueueUpdate<'_> {
    /// The oldest claim, if serving `permits` for a later `ticket` first would delay it.
    pub(super) fn find_delayed_claim(&self, ticket: u64, permits: u64) -> Option<&Entry> {
        let (_, claim) = self.state.claims.first_key_value().filter(|(own, _)| **own < ticket)?;
        let (now, ready_time) = self.with_store(&claim.policy, |store| {
            store.get_ready_time(permits, claim.request.permits)
        });
        (ready_time.ready_at > claim.not_before.max(now)).then_some(claim)
    }

    /// Moves a claim into the queue, if the head with this ticket would delay it.
    pub(super) fn promote_claim(&mut self, ticket: u64) -> bool {
        let permits = self.get_entry_mut(ticket).request.permits;
        let is_delayed = self.find_delayed_claim(ticket, permits).is_some();
        if is_delayed && let Some((_, mut claim)) = self.state.claims.pop_first() {
            claim.promoted_for = Some(ticket);
            self.state.waiting.insert_entry(claim);
        }
        is_delayed
    }

    /// Makes a promoted head a claim again, since what it was promoted for has changed.
    pub(super) fn demote_head(&mut self) {
        let head = self.get_head().filter(|head| head.promoted_for.is_some());
        let is_early = |head: &&Entry| head.not_before > self.store.read_time();
        if let Some(ticket) = head.filter(is_early).map(|head| head.request.ticket)
            && let Some(mut claim) = self.remove_entry(ticket)
        {
            (claim.promoted_for, claim.wake_at) = (None, claim.not_before);
            self.state.claims.insert(ticket, claim);
        }
    }

    pub(super) fn drop_overdue_claims(&mut self, now: u64) {
        while let Some(claim) = self.state.claims.first_entry()
            && claim.get().get_overdue_time() <= now
        {
            self.wakers.extend(claim.remove().waker);
        }
    }

    /// If every entry waits for another queue that `request` does not need, they move there.
    pub(super) fn remove_blocked_entries(&mut self, request: &WaitRequest) {
        if let Some(queue_id) = self.get_head().and_then(|head| head.awaited_queue)
            && !request.kind.get_queue_ids().contains(&queue_id)
            && self.state.waiting.is_needed_by_all(queue_id)
        {
            while let Some(first) = self.state.waiting.get_first() {
                self.remove_entry(first.request.ticket);
            }
        }
    }

    fn apply_intent(&mut self, request: &WaitRequest, intent: Intent) {
        let ticket = request.ticket;
        let (awaited_queue, not_before, as_of) = match intent {
            Intent::Poll => return,
            Intent::Reserve { not_before, as_of } => (None, not_before, as_of),
            Intent::Yield { awaited_queue, due, .. } => (Some(awaited_queue), due, None),
        };
        self.drop_reservation(ticket);
        let claim = self.state.claims.remove(&ticket);
        let waiting = &mut self.state.waiting;
        // The entries behind it would only follow it to the other queue, one after the other.
        let stays_in_queue = awaited_queue.is_none_or(|queue_id| {
            waiting.get_first().is_some_and(|first| first.request.ticket == ticket)
                && waiting.len() > 1
                && waiting.is_needed_by_all(queue_id)
        });
        let set_plan = |entry: &mut Entry, awaited_queue| {
            (entry.not_before, entry.awaited_queue) = (not_before, awaited_queue);
            (entry.as_of, entry.promoted_for) = (as_of, None);
            entry.wake_at = if matches!(intent, Intent::Yield { .. }) { not_before } else { NEVER };
            entry.request.poll_timeout = request.poll_timeout;
        };
        if stays_in_queue && let Some(entry) = waiting.get_entry_mut(ticket) {
            return set_plan(entry, awaited_queue);
        }
        let entry = claim.or_else(|| waiting.remove_entry(ticket));
        if matches!(intent, Intent::Yield { has_claim: false, .. }) {
            return;
        }
        let mut entry = entry.unwrap_or_else(|| self.create_entry(request));
        set_plan(&mut entry, None);
        if stays_in_queue {
            self.state.waiting.insert_entry(entry);
        } else {
            self.state.claims.insert(ticket, entry);
        }
    }

    fn update_part(&mut self, request: &WaitRequest, intent: Intent) -> PartStatus {
        let ticket = request.ticket;
        self.remove_blocked_entries(request);
        if !self.state.finished.contains_key(&ticket) {
            self.apply_intent(request, intent);
        }
        let has_yielded = self.state.waiting.get_entry(ticket).is_some()
            && !self.remove_overdue_entries(request, true);
        if !has_yielded {
            self.advance_queue();
        }
        let has_older_waiter = self.state.waiting.count_permits_ahead(ticket) > 0;
        let entry = self.state.waiting.get_entry(ticket);
        let not_before = entry.map_or(0, |entry| entry.not_before);
        let lateness = &self.state.lateness;
        let (tolerance, allowance) = (lateness.get_measured_allowance(), lateness.get_allowance());
        let create_status = |state, now, ready_time, wake_at| PartStatus {
            state,
            now,
            ready_time,
            not_before,
            wake_at,
            tolerance,
            allowance,
            has_yielded,
        };
        if entry.is_none_or(|entry| entry.awaited_queue.is_some()) {
            let (now, ready_time) = self.estimate_ready_time(request);
            let state = match self.state.finished.remove(&ticket) {
                Some((Err(denied), _)) => PartState::Refused(denied),
                _ => PartState::Absent { has_older_waiter },
            };
            return create_status(state, now, ready_time, NEVER);
        }
        let (state, ready_at, wake_at) = match &self.state.reservation {
            Some(HeadReservation { ticket: holder, stage: Stage::Held { grant, latency, .. } })
                if *holder == ticket =>
            {
                let earliest = grant.due.saturating_sub(*latency);
                let ready_at = if earliest > not_before { earliest } else { 0 };
                (
                    PartState::Held { due: grant.due, was_delayed: grant.grant.delay > 0 },
                    ready_at,
                    grant.due,
                )
            }
            _ => match self.plan_wake_up(ticket) {
                Err(denied) => (PartState::Refused(denied), 0, NEVER),
                Ok((ready_at, wake_at)) => match (has_older_waiter, self.get_held_grant()) {
                    (true, _) => (PartState::Behind, ready_at, wake_at),
                    (false, Some((_, held))) => (PartState::Next, ready_at.max(held.due), held.due),
                    (false, None) => (PartState::Pending, ready_at, wake_at),
                },
            },
        };
        create_status(state, self.store.read_time(), ReadyTime::new(ready_at), wake_at)
    }
}

impl WaitQueue {
    pub fn update_part(
        &self,
        store: &dyn QueueStore,
        request: &WaitRequest,
        intent: Intent,
        waker: &Waker,
    ) -> PartStatus {
        self.update_queue(store, Some((request.ticket, waker)), |update| {
            update.with_poller(|update| update.update_part(request, intent))
        })
    }

    /// Leaves the queue with the part's grant, if it still has one that is due.
    pub fn take_part(
        &self,
        store: &dyn QueueStore,
        ticket: u64,
        release: Release,
    ) -> Option<Grant> {
        self.update_queue(store, None, |update| {
            let now = store.read_time();
            update
                .get_held_grant()
                .filter(|(holder, held)| *holder == ticket && held.due <= now)?;
            let grant = update.release_head(now, Some(release));
            if grant.is_some() {
                update.dropped_waker = update.state.waiting.remove_entry(ticket)?.waker;
            }
            update.advance_queue();
            grant
        })
    }
}
