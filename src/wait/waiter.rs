//! What a caller does between joining the queue and leaving it: async, or blocking.

use std::future::poll_fn;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, Waker, ready};

use super::queue::{WaitProgress, WaitRequest};
use super::{BoxFuture, QueueRef, QueueStore, TimedGrant, TimedStore};
use crate::clock::{DEFAULT_SLACK, create_thread_waker};
use crate::outcome::{Denied, Grant, NEVER, to_nanos};

/// A position in a queue. Dropping it before it has finished costs no permit.
struct Waiter<'a, S: QueueStore + ?Sized> {
    store: &'a S,
    queue: QueueRef<'a>,
    ticket: u64,
    is_finished: bool,
}

impl<'a, S: QueueStore + ?Sized> Waiter<'a, S> {
    fn join_queue(store: &'a S, request: WaitRequest) -> Result<Self, Denied> {
        let queue = store.open_queue();
        let ticket = queue.join_queue(store.as_queue_store(), request)?;
        Ok(Self { store, queue, ticket, is_finished: false })
    }

    fn poll_progress(&mut self, waker: &Waker) -> WaitProgress {
        let progress = self.queue.poll_ticket(self.store.as_queue_store(), self.ticket, waker);
        self.is_finished = matches!(progress, WaitProgress::Finished(_));
        progress
    }
}

impl<S: QueueStore + ?Sized> Drop for Waiter<'_, S> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.queue.cancel_ticket(self.store.as_queue_store(), self.ticket);
        }
    }
}

pub async fn wait_in_queue(
    store: &dyn TimedStore,
    permits: u64,
    timeout: u64,
    is_joint: bool,
) -> Result<TimedGrant, Denied> {
    let mut waiter = Waiter::join_queue(
        store,
        WaitRequest { permits, timeout, slack: store.get_slack(), is_joint },
    )?;
    let mut timer: Option<(u64, BoxFuture<'_, ()>)> = None;
    poll_fn(|context| {
        loop {
            let wake_at = match waiter.poll_progress(context.waker()) {
                WaitProgress::Finished(result) => return Poll::Ready(result),
                WaitProgress::SleepUntil(NEVER) => return Poll::Pending,
                WaitProgress::SleepUntil(time) => time,
            };
            timer.take_if(|(time, _)| *time != wake_at);
            let (_, sleep) = timer.get_or_insert_with(|| (wake_at, store.sleep_until(wake_at)));
            ready!(sleep.as_mut().poll(context));
            timer = None;
        }
    })
    .await
}

pub async fn wait_for_grant(
    store: &dyn TimedStore,
    permits: u64,
    timeout: u64,
) -> Result<Grant, Denied> {
    Ok(wait_in_queue(store, permits, timeout, false).await?.grant)
}

/// A wait for permits that a `poll` method can own. It allocates only if it queues, and dropping it
/// then costs no permit.
// The mutex is never locked. It only keeps the adapters `Sync`.
#[derive(Default)]
pub struct PermitWait<'a>(pub Option<Mutex<BoxFuture<'a, Result<Grant, Denied>>>>);

impl<'a> PermitWait<'a> {
    /// The closures count only on the call that starts a wait.
    #[inline(always)]
    pub fn poll_grant(
        &mut self,
        context: &mut Context<'_>,
        try_bypass_queue: impl FnOnce() -> Option<Grant>,
        start_wait: impl FnOnce() -> BoxFuture<'a, Result<Grant, Denied>>,
    ) -> Poll<Result<Grant, Denied>> {
        if self.0.is_none() {
            ready!(poll_budget(context));
            if let Some(grant) = try_bypass_queue() {
                return Poll::Ready(Ok(grant));
            }
        }
        let future = self.0.get_or_insert_with(|| Mutex::new(start_wait()));
        let future = future.get_mut().unwrap_or_else(PoisonError::into_inner);
        let result = ready!(future.as_mut().poll(context));
        self.0 = None;
        Poll::Ready(result)
    }
}

pub fn block_in_queue(store: &dyn QueueStore, permits: u64, timeout: u64) -> Result<Grant, Denied> {
    let request = WaitRequest { permits, timeout, slack: to_nanos(DEFAULT_SLACK), is_joint: false };
    let (mut waiter, waker) = (Waiter::join_queue(store, request)?, create_thread_waker());
    loop {
        match waiter.poll_progress(&waker) {
            WaitProgress::Finished(result) => return result.map(|timed| timed.grant),
            WaitProgress::SleepUntil(time) => store.park_until(time),
        }
    }
}

/// Spends a unit of tokio's cooperative budget, so that a loop of calls that never wait still yields.
#[inline(always)]
pub fn poll_budget(_context: &mut Context<'_>) -> Poll<()> {
    #[cfg(feature = "tokio")]
    ready!(tokio::task::coop::poll_proceed(_context)).made_progress();
    Poll::Ready(())
}
