//! The first-come, first-served queue of one limit.
//!
//! The queue, not a waiter, owns the first waiter's reservation, and any waiter that is polled
//! advances the queue. Each waiter sleeps until its own estimated due time. So a waiter that is
//! leaked or not polled is granted its permits in turn, and delays the others by no more.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use super::lateness::Lateness;
use super::{BoxFuture, QueueRef, QueueStore, StartedReservation, SuppliedPolicy, TimedGrant};
use crate::algorithm::{ReadyTime, Request};
use crate::outcome::{Denied, NEVER};
use crate::sync::{AtomicU64, Mutex, const_fn, lock_mutex};

/// How often waiters poll while a remote reservation is in flight, in case its poller has stopped.
const PENDING_POLL_INTERVAL: u64 = 20_000_000;

pub struct WaitQueue {
    /// 1 while there are waiters or lateness to make up for. Written under the lock.
    is_active: AtomicU64,
    state: Mutex<QueueState>,
}

struct QueueState {
    /// By ticket.
    waiting: BTreeMap<u64, QueueEntry>,
    /// Results that their waiters have not collected, by ticket.
    finished: BTreeMap<u64, Result<TimedGrant, Denied>>,
    /// The first waiter's.
    reservation: HeadReservation,
    next_ticket: u64,
    /// The permits of all entries that have ever joined, and of those in `waiting`.
    joined_permits: u128,
    waiting_permits: u128,
    /// While this is not 0, no reservation is made.
    suspension_count: usize,
    lateness: Lateness,
}

enum HeadReservation {
    None,
    Pending(BoxFuture<'static, Result<TimedGrant, Denied>>),
    Held { grant: TimedGrant, has_slept: bool },
}

/// What one waiter asks for.
#[derive(Clone, Copy)]
pub struct WaitRequest {
    pub permits: u64,
    pub timeout: u64,
    /// The lateness that the waiter's timer declares.
    pub slack: u64,
    /// Whether the waiter needs other limits too.
    pub is_joint: bool,
}

struct QueueEntry {
    request: WaitRequest,
    arrived_at: u64,
    /// `joined_permits` when it joined.
    offset: u128,
    waker: Option<Waker>,
    policy: SuppliedPolicy,
}

impl QueueEntry {
    fn get_deadline(&self) -> u64 {
        self.arrived_at.saturating_add(self.request.timeout)
    }
}

/// One operation under the queue's lock. It collects wakers, which run after the lock is released.
struct QueueUpdate<'a> {
    state: &'a mut QueueState,
    store: &'a dyn QueueStore,
    wakers: &'a mut Vec<Waker>,
    /// The waker of the waiter that is being polled.
    poller: Option<&'a Waker>,
}

impl QueueUpdate<'_> {
    /// Runs `operation` under the first waiter's policy, which need not be the caller's.
    fn with_head_store<T>(&self, operation: impl Fn(&dyn QueueStore) -> T) -> T {
        let mut result = None;
        if let Some((_, head)) = self.state.waiting.first_key_value() {
            self.store.run_under_policy(&head.policy, &mut |store| result = Some(operation(store)));
        }
        result.unwrap_or_else(|| operation(self.store))
    }

    fn remove_entry(&mut self, ticket: u64) -> Option<QueueEntry> {
        let mut entry = self.state.waiting.remove(&ticket)?;
        self.state.waiting_permits -= u128::from(entry.request.permits);
        self.wakers.extend(entry.waker.take());
        Some(entry)
    }

    fn finish_entry(&mut self, ticket: u64, mut result: Result<TimedGrant, Denied>) {
        if let (Some(entry), Ok(TimedGrant { grant, due })) =
            (self.remove_entry(ticket), &mut result)
        {
            // Settlement needs to know whether the grant was delayed at all.
            grant.delay = due.saturating_sub(entry.arrived_at).max(grant.delay.min(1));
        }
        self.state.finished.insert(ticket, result);
    }

    /// Makes the first waiters recompute their sleep. The second stands in if the first is not polled.
    fn wake_first_waiters(&mut self, count: usize) {
        let entries = self.state.waiting.values_mut().take(count);
        self.wakers.extend(entries.filter_map(|entry| entry.waker.take()));
    }

    /// Cancels the first waiter's reservation, unless later reservations count on it.
    fn recall_reservation(&mut self) {
        if let HeadReservation::Held { grant, .. } = &self.state.reservation
            && self.with_head_store(|store| store.refund_grant(&grant.grant))
        {
            self.state.reservation = HeadReservation::None;
        }
    }

    /// Grants every waiter that is due, and reserves for the next.
    fn advance_queue(&mut self) {
        let (mut now, mut has_changed) = (self.store.read_time(), false);
        while let Some((&ticket, head)) = self.state.waiting.first_key_value() {
            let (permits, deadline) = (head.request.permits, head.get_deadline());
            let started =
                match std::mem::replace(&mut self.state.reservation, HeadReservation::None) {
                    HeadReservation::None if self.state.suspension_count > 0 => break,
                    HeadReservation::None => {
                        let as_of = self.state.lateness.get_catch_up_time(now);
                        let max_wait = if deadline == NEVER {
                            NEVER
                        } else {
                            deadline.saturating_sub(as_of.unwrap_or(now))
                        };
                        has_changed = true;
                        let request = Request { as_of, ..Request::new(permits, max_wait) };
                        self.with_head_store(|store| store.start_reservation(request))
                    }
                    HeadReservation::Pending(mut future) => {
                        let waker = self.poller.unwrap_or(Waker::noop());
                        let Poll::Ready(result) =
                            future.as_mut().poll(&mut Context::from_waker(waker))
                        else {
                            self.state.reservation = HeadReservation::Pending(future);
                            has_changed |= self.poller.is_none();
                            break;
                        };
                        has_changed = true;
                        StartedReservation::Ready(result)
                    }
                    HeadReservation::Held { grant, has_slept } => {
                        if grant.due > now {
                            now = self.store.read_time();
                        }
                        if grant.due > now {
                            self.state.reservation =
                                HeadReservation::Held { grant, has_slept: true };
                            break;
                        }
                        has_changed = true;
                        self.release_head(ticket, permits, grant, now, has_slept);
                        continue;
                    }
                };
            match started {
                StartedReservation::Pending(future) => {
                    self.state.reservation = HeadReservation::Pending(future)
                }
                StartedReservation::Ready(Ok(grant)) => {
                    self.state.reservation = HeadReservation::Held { grant, has_slept: false }
                }
                // A bounded queue that was full at the catch-up time may have room now.
                StartedReservation::Ready(Err(_)) if self.state.lateness.stop_catching_up() => {}
                StartedReservation::Ready(Err(denied)) => self.finish_entry(ticket, Err(denied)),
            }
        }
        if has_changed {
            self.wake_first_waiters(2);
        }
    }

    fn release_head(
        &mut self,
        ticket: u64,
        permits: u64,
        mut grant: TimedGrant,
        now: u64,
        has_slept: bool,
    ) {
        if has_slept && self.store.get_pause_end() > now {
            // The pause could not recall this reservation.
            self.with_head_store(|store| store.refund_grant(&grant.grant));
            return;
        }
        let is_stalled = now - grant.due > self.state.lateness.get_allowance();
        self.state.lateness.record_release(grant.due, now, grant.grant.delay > 0, has_slept);
        // After a stall, proceeding on the old reservation would add to a whole new burst.
        if is_stalled
            && self.store.has_recovered()
            && let StartedReservation::Ready(Ok(renewed)) =
                self.with_head_store(|store| store.start_reservation(Request::new(permits, 0)))
        {
            grant = renewed;
        }
        self.finish_entry(ticket, Ok(grant));
    }

    /// When `permits` could be served after `permits_ahead`, which include the first waiter's.
    fn estimate_ready_time(&self, permits_ahead: u128, permits: u64) -> (u64, ReadyTime) {
        let (reserved_permits, due) = match &self.state.reservation {
            HeadReservation::Held { grant, .. } => (grant.grant.get_permits(), grant.due),
            _ => (0, 0),
        };
        let queued_permits = u64::try_from(permits_ahead.saturating_sub(reserved_permits.into()))
            .unwrap_or(u64::MAX);
        let (now, ready_time) = self.store.get_ready_time(queued_permits, permits);
        (now, ready_time.merge_with(ReadyTime::new(due)))
    }

    fn poll_ticket(&mut self, ticket: u64, waker: &Waker) -> WaitProgress {
        // The poller's own waker need not run.
        let replaced = self.state.waiting.get_mut(&ticket).and_then(|entry| entry.waker.take());
        if !self.state.finished.contains_key(&ticket) {
            self.advance_queue();
        }
        if let Some(result) = self.state.finished.remove(&ticket) {
            return WaitProgress::Finished(result);
        }
        let (state, entry) = (&*self.state, &self.state.waiting[&ticket]);
        let permits = entry.request.permits;
        let head_offset = state.waiting.first_key_value().map_or(0, |(_, head)| head.offset);
        // Both bounds count waiters that have left, or that are behind this one.
        let permits_ahead =
            (entry.offset - head_offset).min(state.waiting_permits - u128::from(permits));
        let wake_at = match &state.reservation {
            HeadReservation::Held { grant, .. } if permits_ahead == 0 => grant.due,
            reservation => {
                let (now, ready_time) = self.estimate_ready_time(permits_ahead, permits);
                // The waiters ahead may be due at the deadline itself, and wake a little after it.
                let expires_at =
                    entry.get_deadline().saturating_add(state.lateness.get_allowance() + 1);
                if now >= expires_at && permits_ahead > 0 {
                    self.remove_entry(ticket);
                    return WaitProgress::Finished(Err(ready_time
                        .check_wait(now, 0)
                        .err()
                        .unwrap_or(Denied { wait: 0 })));
                }
                let is_held = matches!(reservation, HeadReservation::Held { .. });
                let earliest = if is_held { 0 } else { now + PENDING_POLL_INTERVAL };
                ready_time.ready_at.min(expires_at).max(earliest)
            }
        };
        let waker = match replaced {
            Some(replaced) if replaced.will_wake(waker) => replaced,
            replaced => {
                self.wakers.extend(replaced);
                waker.clone()
            }
        };
        self.state.waiting.entry(ticket).and_modify(|entry| entry.waker = Some(waker));
        WaitProgress::SleepUntil(wake_at)
    }
}

pub enum WaitProgress {
    Finished(Result<TimedGrant, Denied>),
    /// Poll again at this time, or when woken.
    SleepUntil(u64),
}

impl WaitQueue {
    const_fn! {
        pub const fn new() -> Self {
            let state = QueueState {
                waiting: BTreeMap::new(),
                finished: BTreeMap::new(),
                reservation: HeadReservation::None,
                next_ticket: 0,
                joined_permits: 0,
                waiting_permits: 0,
                suspension_count: 0,
                lateness: Lateness::new(),
            };
            Self { is_active: AtomicU64::new(0), state: Mutex::new(state) }
        }
    }

    #[inline(always)]
    pub fn is_active(&self) -> bool {
        // Relaxed: only a hint, which a caller who arrives later sees.
        self.is_active.load(Relaxed) != 0
    }

    /// Whether the queue holds nothing that matters at `now`.
    #[cfg(feature = "keyed")]
    pub fn is_idle(&self, now: u64) -> bool {
        let mut state = lock_mutex(&self.state);
        state.waiting.is_empty() && state.lateness.get_catch_up_time(now).is_none()
    }

    fn update_queue<T>(
        &self,
        store: &dyn QueueStore,
        poller: Option<&Waker>,
        operation: impl FnOnce(&mut QueueUpdate<'_>) -> T,
    ) -> T {
        let mut wakers = Vec::new();
        let mut state = lock_mutex(&self.state);
        let result =
            operation(&mut QueueUpdate { state: &mut state, store, wakers: &mut wakers, poller });
        let is_active = !state.waiting.is_empty() || state.lateness.is_catching_up();
        if is_active != self.is_active() {
            self.is_active.store(is_active.into(), Relaxed);
        }
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    /// The time, and when a new waiter for `permits` could be served.
    pub fn estimate_ready_time(&self, store: &dyn QueueStore, permits: u64) -> (u64, ReadyTime) {
        self.update_queue(store, None, |update| {
            update.estimate_ready_time(update.state.waiting_permits, permits)
        })
    }

    /// Whether the first waiter needs other limits too. `None` if there is no waiter.
    pub fn is_head_joint(&self) -> Option<bool> {
        lock_mutex(&self.state).waiting.first_key_value().map(|(_, head)| head.request.is_joint)
    }

    pub fn get_lateness_allowance(&self) -> u64 {
        lock_mutex(&self.state).lateness.get_allowance()
    }

    /// Returns a ticket, unless the waiters ahead leave no chance of being served in time.
    pub fn join_queue(&self, store: &dyn QueueStore, request: WaitRequest) -> Result<u64, Denied> {
        self.update_queue(store, None, |update| {
            let (now, ready_time) =
                update.estimate_ready_time(update.state.waiting_permits, request.permits);
            ready_time.check_wait(now, request.timeout)?;
            let state = &mut *update.state;
            let (ticket, offset) = (state.next_ticket, state.joined_permits);
            let policy = store.get_supplied_policy();
            let entry = QueueEntry { request, arrived_at: now, offset, waker: None, policy };
            state.waiting.insert(ticket, entry);
            state.next_ticket += 1;
            state.joined_permits += u128::from(request.permits);
            state.waiting_permits += u128::from(request.permits);
            state.lateness.slack = request.slack;
            Ok(ticket)
        })
    }

    pub fn poll_ticket(&self, store: &dyn QueueStore, ticket: u64, waker: &Waker) -> WaitProgress {
        self.update_queue(store, Some(waker), |update| update.poll_ticket(ticket, waker))
    }

    /// Removes a waiter that has not collected its result, and refunds what it was granted.
    pub fn cancel_ticket(&self, store: &dyn QueueStore, ticket: u64) {
        self.update_queue(store, None, |update| {
            if let Some(Ok(TimedGrant { grant, .. })) = update.state.finished.remove(&ticket) {
                // Newest first, so that both are undone in full.
                update.recall_reservation();
                store.refund_grant(&grant);
            } else if update
                .state
                .waiting
                .first_key_value()
                .is_some_and(|(first, _)| *first == ticket)
            {
                update.recall_reservation();
                update.state.reservation = HeadReservation::None;
            }
            update.remove_entry(ticket);
            update.advance_queue();
        });
    }
}

/// While it lives, the queue holds no reservation that it could recall. So a settlement, a pause or
/// a change of policy applies to the first waiter too.
pub struct Suspension<'a> {
    store: &'a dyn QueueStore,
    queue: QueueRef<'a>,
    /// How many waiters recompute their sleep afterwards.
    wake_count: usize,
}

impl<'a> Suspension<'a> {
    pub fn new(store: &'a dyn QueueStore, wake_count: usize) -> Self {
        let queue = store.open_queue();
        queue.update_queue(store, None, |update| {
            update.advance_queue();
            update.state.suspension_count += 1;
            update.recall_reservation();
        });
        Self { store, queue, wake_count }
    }
}

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.queue.update_queue(self.store, None, |update| {
            update.state.suspension_count -= 1;
            update.advance_queue();
            update.wake_first_waiters(self.wake_count);
        });
    }
}

/// Runs `change` so that it applies to the first waiter too, and wakes `wake_count` waiters.
pub fn run_with_suspended_queue<T>(
    store: &dyn QueueStore,
    wake_count: usize,
    change: impl FnOnce() -> T,
) -> T {
    let _suspension = Suspension::new(store, wake_count);
    change()
}

/// Runs `reset` so that every waiter is served from the new state.
pub fn run_reset_with_waiters<T>(store: &dyn QueueStore, reset: impl FnOnce() -> T) -> T {
    let suspension = Suspension::new(store, usize::MAX);
    // A reservation that could not be recalled goes with the old state.
    suspension
        .queue
        .update_queue(store, None, |update| update.state.reservation = HeadReservation::None);
    reset()
}

/// Runs `refund` so that the waiters get the permits at once.
pub fn run_refund_with_waiters<T>(store: &dyn QueueStore, refund: impl FnOnce() -> T) -> T {
    let suspension = store.has_waiters().then(|| Suspension::new(store, 0));
    let result = refund();
    // A waiter may have joined and reserved meanwhile.
    drop(suspension.or_else(|| store.has_waiters().then(|| Suspension::new(store, 0))));
    result
}
