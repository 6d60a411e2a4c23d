//! The first-come, first-served queue of one limit.
//!
//! The queue, not a waiter, owns the reservation of its *head*, and any waiter that is polled
//! advances the queue. Each waiter sleeps until its own estimated due time. So a waiter that is
//! leaked or not polled delays the others by no more than its own permits.
//!
//! | File | Has |
//! |---|---|
//! | `advance.rs` | how the head is reserved for and released |
//! | `poll.rs` | what a waiter does when it is polled |
//! | `part.rs` | a joint waiter's part in this queue |
//! | `suspension.rs` | how a settlement, a pause or a new policy reaches the head |

mod advance;
mod part;
mod poll;
mod suspension;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

pub use advance::Release;
pub use part::{Intent, PartState, PartStatus};
pub use poll::WaitProgress;
pub use suspension::*;

use super::entries::{Entries, Entry, WaitRequest};
use super::lateness::Lateness;
use super::ramp::Ramp;
use super::{BoxFuture, QueueStore, SuppliedPolicy, TimedGrant};
use crate::outcome::{Denied, Grant};
use crate::sync::{AtomicU64, Mutex, const_fn, lock_mutex};

pub struct WaitQueue {
    /// 1 while a new caller must go through the queue. Written under the lock.
    is_active: AtomicU64,
    state: Mutex<QueueState>,
}

struct QueueState {
    waiting: Entries,
    /// Joint waiters that will need this limit at their `not_before`, by ticket.
    claims: BTreeMap<u64, Box<Entry>>,
    /// Results that their waiters have not collected, by ticket, each with its time.
    finished: BTreeMap<u64, (Result<Grant, Denied>, u64)>,
    /// The ticket of the newest single waiter that has found another in the queue.
    last_shared_ticket: Option<u64>,
    /// It belongs to the first entry, unless an older one has joined that could not recall it.
    reservation: Option<HeadReservation>,
    /// The ticket of a transfer that is between two chunks of its turn, and until when it keeps it.
    turn: Option<(u64, u64)>,
    /// While this is not 0, no reservation is made.
    suspension_count: usize,
    lateness: Lateness,
    ramp: Ramp,
}

struct HeadReservation {
    ticket: u64,
    stage: Stage,
}

enum Stage {
    Pending {
        future: BoxFuture<'static, Result<TimedGrant, Denied>>,
        started_at: u64,
    },
    /// `latency` is how long it was pending. Its due time may be that much later than the store's.
    Held {
        grant: TimedGrant,
        latency: u64,
        has_slept: bool,
    },
}

/// One operation under the queue's lock. It collects wakers, which run after the lock is released.
struct QueueUpdate<'a> {
    state: &'a mut QueueState,
    is_active: &'a AtomicU64,
    store: &'a dyn QueueStore,
    wakers: &'a mut Vec<Waker>,
    /// The ticket and the waker of the waiter that is being polled.
    poller: Option<(u64, &'a Waker)>,
    /// Dropped after the lock, since that can drop its task.
    dropped_waker: Option<Waker>,
}

impl QueueUpdate<'_> {
    fn get_head(&self) -> Option<&Entry> {
        match &self.state.reservation {
            Some(reservation) => self.state.waiting.get_entry(reservation.ticket),
            None => self.state.waiting.get_first(),
        }
    }

    fn get_entry_mut(&mut self, ticket: u64) -> &mut Entry {
        self.state.waiting.get_entry_mut(ticket).expect("the ticket is in the queue")
    }

    /// The head's grant, unless it has none yet.
    fn get_held_grant(&self) -> Option<(u64, &TimedGrant)> {
        match &self.state.reservation {
            Some(HeadReservation { ticket, stage: Stage::Held { grant, .. } }) => {
                Some((*ticket, grant))
            }
            _ => None,
        }
    }

    /// Runs `operation` under a waiter's policy, which need not be the caller's.
    fn with_store<T>(
        &self,
        policy: &SuppliedPolicy,
        operation: impl Fn(&dyn QueueStore) -> T,
    ) -> T {
        let mut result = None;
        self.store.run_under_policy(policy, &mut |store| result = Some(operation(store)));
        result.expect("the operation has run")
    }

    fn with_entry_store<T>(&self, ticket: u64, operation: impl Fn(&dyn QueueStore) -> T) -> T {
        let entry = self.state.waiting.get_entry(ticket).expect("the ticket is in the queue");
        self.with_store(&entry.policy, operation)
    }

    fn create_entry(&mut self, request: &WaitRequest) -> Box<Entry> {
        self.state.lateness.slack = request.slack;
        Entry::new(request.clone(), self.store.get_supplied_policy())
    }

    /// Removes an entry with its reservation, and wakes its waiter.
    fn remove_entry(&mut self, ticket: u64) -> Option<Box<Entry>> {
        self.drop_reservation(ticket);
        let mut entry = self.state.waiting.remove_entry(ticket)?;
        self.wakers.extend(entry.waker.take());
        Some(entry)
    }

    fn finish_entry(&mut self, ticket: u64, result: Result<Grant, Denied>, time: u64) {
        self.remove_entry(ticket);
        self.state.finished.insert(ticket, (result, time));
    }

    /// Makes the first waiters recompute their sleep.
    fn wake_first_waiters(&mut self, count: usize) {
        let entries = self.state.waiting.iter_mut().take(count);
        self.wakers.extend(entries.filter_map(|entry| entry.waker.take()));
    }

    /// Cancels the head's reservation, unless later reservations count on it.
    fn recall_reservation(&mut self) {
        if let Some((ticket, TimedGrant { grant, .. })) = self.get_held_grant()
            && self.with_entry_store(ticket, |store| store.refund_grant(grant))
        {
            self.state.reservation = None;
        }
    }

    /// Refunds the caller's grant, which it has not collected.
    fn refund_finished(&mut self, grant: &Grant) {
        // Newest first, so that both are undone in full.
        self.recall_reservation();
        self.store.refund_grant(grant);
    }

    /// Cancels the reservation if it is `ticket`'s, whether or not that restores anything.
    fn drop_reservation(&mut self, ticket: u64) {
        if self.state.reservation.as_ref().is_some_and(|reservation| reservation.ticket == ticket) {
            self.recall_reservation();
            self.state.reservation = None;
        }
    }
}

impl WaitQueue {
    const_fn! {
        pub const fn new() -> Self {
            let state = QueueState {
                waiting: Entries::new(),
                claims: BTreeMap::new(),
                finished: BTreeMap::new(),
                last_shared_ticket: None,
                reservation: None,
                turn: None,
                suspension_count: 0,
                lateness: Lateness::new(),
                ramp: Ramp::NONE,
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

    /// The permits of the waiters before `ticket` that have no reservation. `None` if none is before it.
    #[cfg(feature = "redis")]
    pub fn count_unreserved_permits(&self, ticket: u64) -> Option<u64> {
        let state = lock_mutex(&self.state);
        let permits @ 1.. = state.waiting.count_permits_ahead(ticket) else { return None };
        let reserved_permits = match &state.reservation {
            Some(HeadReservation { stage: Stage::Held { grant, .. }, .. }) => {
                grant.grant.get_permits()
            }
            _ => 0,
        };
        Some(u64::try_from(permits).unwrap_or(u64::MAX).saturating_sub(reserved_permits))
    }

    /// Whether the waiter with this ticket, or a later one, has found another in the queue.
    pub fn was_shared_since(&self, ticket: u64) -> bool {
        lock_mutex(&self.state).last_shared_ticket >= Some(ticket)
    }

    fn update_queue<T>(
        &self,
        store: &dyn QueueStore,
        poller: Option<(u64, &Waker)>,
        operation: impl FnOnce(&mut QueueUpdate<'_>) -> T,
    ) -> T {
        let mut wakers = Vec::new();
        let mut state = lock_mutex(&self.state);
        let mut update = QueueUpdate {
            state: &mut state,
            is_active: &self.is_active,
            store,
            wakers: &mut wakers,
            poller,
            dropped_waker: None,
        };
        let (result, _dropped_waker) = (operation(&mut update), update.dropped_waker);
        // A remote store serves a queue one round trip at a time, which a claim is not worth.
        let is_active = !state.waiting.is_empty()
            || state.lateness.is_catching_up()
            || !state.claims.is_empty() && !store.is_remote();
        if is_active != self.is_active() {
            self.is_active.store(is_active.into(), Relaxed);
        }
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    /// Removes a waiter that has not collected its result, and refunds what it was granted.
    pub fn cancel_ticket(&self, store: &dyn QueueStore, ticket: u64) {
        self.update_queue(store, None, |update| {
            if let Some((Ok(grant), _)) = update.state.finished.remove(&ticket) {
                update.refund_finished(&grant);
            }
            update.dropped_waker =
                update.state.claims.remove(&ticket).and_then(|claim| claim.waker);
            update.remove_entry(ticket);
            update.advance_queue();
        });
    }
}
