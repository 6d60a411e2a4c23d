//! Lets a change of a limit apply to the head of its queue, which already has a reservation.

use crate::wait::{QueueRef, QueueStore};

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
            update.demote_head();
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
    suspension.queue.update_queue(store, None, |update| update.state.reservation = None);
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
