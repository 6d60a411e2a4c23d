//! Reserves for the head of a queue, and releases it when it is due.

use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use super::{HeadReservation, QueueUpdate, Stage};
use crate::algorithm::{Burst, BurstKind, Request, RequestKind};
use crate::outcome::{Denied, Grant, NEVER};
use crate::wait::entries::WaiterKind;
use crate::wait::{QueueStore, StartedReservation, TimedGrant};

/// How long a transfer keeps its turn between two chunks.
const TURN_TIMEOUT: u64 = 2_000_000;

/// A window counts a late waiter from its release if its burst lasts this many times the lateness.
const BURST_TIME_PER_LATENESS: u64 = 34;

/// A grant that no timer has delayed counts as on time within this.
const MAX_PROMPT_LATENESS: u64 = 50_000;

/// What a queue needs to know of a wait that has ended, to make up for a late timer.
#[derive(Clone, Copy)]
pub struct Release {
    /// Whether a limit made it wait.
    pub was_delayed: bool,
    /// How late a timer woke it, if one did.
    pub timer_lateness: Option<u64>,
    /// Whether it has lost a grant that was due. Its next is not moved to its release, so that
    /// callers who do not queue cannot starve it.
    pub has_lost_grant: bool,
}

impl QueueUpdate<'_> {
    /// Grants every single waiter that is due, and reserves for the next.
    pub(super) fn advance_queue(&mut self) {
        let (mut now, mut has_changed) = (self.store.read_time(), false);
        self.drop_overdue_claims(now);
        let promoted_for = self.get_head().and_then(|head| head.promoted_for);
        if promoted_for.is_some_and(|ticket| self.state.waiting.get_entry(ticket).is_none()) {
            self.demote_head();
        }
        while let Some(head) = self.get_head() {
            let (ticket, is_joint) = (head.request.ticket, head.is_joint());
            match self.state.reservation.as_mut().map(|reservation| &mut reservation.stage) {
                None => {
                    if !self.start_reservation(ticket, now) {
                        break;
                    }
                }
                Some(Stage::Pending { future, started_at }) => {
                    let waker = self.poller.map_or(Waker::noop(), |(_, waker)| waker);
                    let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(waker))
                    else {
                        has_changed |= self.poller.is_none();
                        break;
                    };
                    now = self.store.read_time();
                    let latency = now.saturating_sub(*started_at);
                    self.record_reservation(ticket, result, latency);
                }
                Some(Stage::Held { grant, has_slept, .. }) => {
                    if grant.due > now {
                        now = self.store.read_time();
                    }
                    let is_due = grant.due <= now;
                    *has_slept |= !is_due;
                    if is_due && !is_joint {
                        if let Some(grant) = self.release_head(now, None) {
                            self.finish_entry(ticket, Ok(grant), now);
                        }
                    } else if !self.displace_head(ticket, is_joint) {
                        break;
                    }
                }
            }
            has_changed = true;
        }
        if has_changed {
            // The second stands in for a single head that is not polled.
            let is_joint = self.get_head().is_some_and(|head| head.is_joint());
            self.wake_first_waiters(if is_joint { 1 } else { 2 });
        }
    }

    /// Takes the head's reservation back if an older waiter has joined. A joint head loses it even
    /// without a refund, since it may be waiting for that waiter elsewhere.
    fn displace_head(&mut self, ticket: u64, is_joint: bool) -> bool {
        if self.state.waiting.count_permits_ahead(ticket) == 0 {
            return false;
        }
        if is_joint {
            self.drop_reservation(ticket);
            let waker = self.get_entry_mut(ticket).waker.take();
            self.wakers.extend(waker);
        }
        self.recall_reservation();
        self.state.reservation.is_none()
    }

    /// Returns false if the head must go without a reservation for now.
    fn start_reservation(&mut self, ticket: u64, now: u64) -> bool {
        self.state.turn.take_if(|(owner, end)| *owner == ticket || *end <= now);
        if self.state.suspension_count > 0 || self.state.turn.is_some_and(|turn| turn.0 < ticket) {
            return false;
        }
        if let Some(queue_id) = self.get_entry_mut(ticket).awaited_queue {
            return !self.state.waiting.is_needed_by_all(queue_id)
                && self.remove_entry(ticket).is_some();
        }
        if self.promote_claim(ticket) {
            return true;
        }
        // A refund that follows the reservation must see the waiter.
        self.is_active.store(1, Relaxed);
        self.state.ramp.record_pause(self.store.get_pause_end(), now);
        let as_of = self.get_entry_mut(ticket).as_of.take();
        let as_of = self.state.lateness.get_catch_up_time(now).or(as_of);
        let head = self.state.waiting.get_entry(ticket).expect("the head is in the queue");
        let deadline = head.get_deadline();
        let max_wait =
            if deadline == NEVER { NEVER } else { deadline.saturating_sub(as_of.unwrap_or(now)) };
        let ramp_time = self.state.ramp.get_release_time(head.request.arrived_at);
        let request = Request {
            as_of,
            not_before: head.not_before.max(ramp_time.min(deadline)),
            kind: match head.request.kind {
                WaiterKind::Transfer { .. } => RequestKind::Transfer,
                _ => RequestKind::Waiter,
            },
            ..Request::new(head.request.permits, max_wait)
        };
        match self.with_store(&head.policy, |store| store.start_reservation(request)) {
            StartedReservation::Ready(result) => self.record_reservation(ticket, result, 0),
            StartedReservation::Pending(future) => {
                let stage = Stage::Pending { future, started_at: now };
                self.state.reservation = Some(HeadReservation { ticket, stage });
            }
        }
        true
    }

    fn record_reservation(
        &mut self,
        ticket: u64,
        result: Result<TimedGrant, Denied>,
        latency: u64,
    ) {
        self.state.reservation = None;
        match result {
            Ok(grant) => {
                self.get_entry_mut(ticket).wake_at = grant.due;
                let stage = Stage::Held { grant, latency, has_slept: false };
                self.state.reservation = Some(HeadReservation { ticket, stage });
            }
            // A bounded queue that was full at the catch-up time may have room now.
            Err(_) if self.state.lateness.stop_catching_up() => {}
            Err(denied) => self.finish_entry(ticket, Err(denied), 0),
        }
    }

    /// Takes the head's grant, which is due. `None` if the head must reserve again.
    pub(super) fn release_head(
        &mut self,
        now: u64,
        joint_release: Option<Release>,
    ) -> Option<Grant> {
        let HeadReservation { ticket, stage: Stage::Held { mut grant, has_slept, latency } } =
            self.state.reservation.take()?
        else {
            unreachable!("the head has a grant")
        };
        let (permits, lateness) = (grant.grant.get_permits(), now - grant.due);
        let is_late = lateness > if has_slept { 0 } else { latency + MAX_PROMPT_LATENESS };
        if (has_slept || joint_release.is_some()) && self.store.get_pause_end() > now {
            // The pause could not recall this reservation.
            self.with_entry_store(ticket, |store| store.refund_grant(&grant.grant));
            return None;
        }
        let is_stalled = lateness > self.state.lateness.get_allowance();
        let Release { was_delayed, timer_lateness, has_lost_grant } =
            joint_release.unwrap_or(Release {
                was_delayed: grant.grant.delay > 0,
                timer_lateness: has_slept.then_some(lateness),
                has_lost_grant: self.get_entry_mut(ticket).has_lost_grant,
            });
        self.state.lateness.record_release(grant.due, now, was_delayed, timer_lateness);
        let moves_grant = is_late
            && !has_lost_grant
            && self.with_entry_store(ticket, |store| {
                // A remote grant is due one round trip late, and moving it takes another.
                let counted_lateness = 2 * latency + if is_stalled { 0 } else { lateness };
                should_move_grant(store.get_bursts().iter().flatten(), permits, counted_lateness)
            });
        if moves_grant {
            self.state.lateness.stop_catching_up();
            self.with_entry_store(ticket, |store| store.refund_grant(&grant.grant));
        }
        // After a stall, proceeding on the old reservation would add to a whole new burst.
        if moves_grant || is_stalled && self.store.has_recovered() {
            let renew_grant = |store: &dyn QueueStore| {
                (!store.is_remote()).then(|| store.start_reservation(Request::new(permits, 0)))
            };
            match self.with_entry_store(ticket, renew_grant) {
                Some(StartedReservation::Ready(Ok(renewed))) => grant = renewed,
                _ if moves_grant => {
                    self.get_entry_mut(ticket).has_lost_grant = true;
                    return None;
                }
                _ => {}
            }
        }
        let waiter_count = self.state.waiting.len();
        let request = &self.get_entry_mut(ticket).request;
        let keeps_turn = matches!(request.kind, WaiterKind::Transfer { keeps_turn: true });
        let arrived_at = request.arrived_at;
        self.state.turn = (keeps_turn && waiter_count > 1).then_some((ticket, now + TURN_TIMEOUT));
        self.state.ramp.record_release(grant.due, waiter_count);
        Some(grant.count_delay_from(arrived_at))
    }
}

/// Whether a grant should count from its release and not from its due time: there is a window with
/// no later reservation, and losing `lateness` costs no member 3% of its rate.
fn should_move_grant<'a>(
    mut bursts: impl Iterator<Item = &'a Burst> + Clone,
    permits: u64,
    lateness: u64,
) -> bool {
    let is_window = |burst: &Burst| burst.kind == BurstKind::Window;
    bursts.clone().any(is_window)
        && bursts.all(|burst| {
            let burst_time = burst.get_earning_time(burst.status.limit.max(permits));
            let reset_after = burst.status.reset_at.saturating_sub(burst.status.now);
            lateness <= burst_time / BURST_TIME_PER_LATENESS
                && (!is_window(burst) || reset_after <= burst_time + burst_time / 16)
        })
}
