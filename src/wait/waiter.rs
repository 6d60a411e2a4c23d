//! What a caller does between joining the queue and leaving it: async, or blocking.

use std::future::poll_fn;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, Waker, ready};

use super::entries::{WaitRequest, create_ticket};
use super::queue::WaitProgress;
use super::{BoxFuture, QueueRef, QueueStore, TimedStore};
use crate::clock::{DEFAULT_SLACK, create_thread_waker};
use crate::outcome::{Denied, Grant, NEVER, to_nanos};

/// A position in a queue. Dropping it before it has finished costs no permit.
struct Waiter<'a, S: QueueStore + ?Sized> {
    store: &'a S,
    queue: QueueRef<'a>,
    request: WaitRequest,
    is_finished: bool,
}

impl<'a, S: QueueStore + ?Sized> Waiter<'a, S> {
    fn new(store: &'a S, request: WaitRequest) -> Self {
        Self { store, queue: store.open_queue(), request, is_finished: false }
    }

    fn poll_progress(
        &mut self,
        waker: &Waker,
        can_yield: bool,
    ) -> WaitProgress<Result<Grant, Denied>> {
        let progress = self.queue.poll_request(
            self.store.as_queue_store(),
            &mut self.request,
            waker,
            can_yield,
        );
        self.is_finished = matches!(progress, WaitProgress::Finished(_));
        progress
    }
}

impl<S: QueueStore + ?Sized> Drop for Waiter<'_, S> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.queue.cancel_ticket(self.store.as_queue_store(), self.request.ticket);
        }
    }
}

/// Calls `poll` until it finishes: whenever the task is woken, and at the time that it returns, on the
/// clock of the store that it returns.
pub async fn poll_with_timer<'a, T>(
    mut poll: impl FnMut(&Waker) -> (WaitProgress<T>, &'a dyn TimedStore),
) -> T {
    let mut timer: Option<((u64, usize), BoxFuture<'a, ()>)> = None;
    poll_fn(|context| {
        loop {
            let (progress, store) = poll(context.waker());
            let wake_at = match progress {
                WaitProgress::Finished(result) => return Poll::Ready(result),
                WaitProgress::SleepUntil(NEVER) => return Poll::Pending,
                WaitProgress::SleepUntil(time) => time,
            };
            let key = (wake_at, std::ptr::from_ref(store).addr());
            timer.take_if(|(last_key, _)| *last_key != key);
            let (_, sleep) = timer.get_or_insert_with(|| (key, store.sleep_until(wake_at)));
            ready!(sleep.as_mut().poll(context));
            timer = None;
        }
    })
    .await
}

pub async fn wait_in_queue(store: &dyn TimedStore, request: WaitRequest) -> Result<Grant, Denied> {
    let mut waiter = Waiter::new(store, request);
    poll_with_timer(|waker| (waiter.poll_progress(waker, true), store)).await
}

pub async fn wait_for_grant(
    store: &dyn TimedStore,
    permits: u64,
    timeout: u64,
) -> Result<Grant, Denied> {
    let create_request =
        || WaitRequest::new(store, create_ticket(), permits, timeout, store.get_slack());
    #[cfg(feature = "redis")]
    if store.is_remote() {
        let limits = [super::joint::JointLimit { store, permits, timeout }];
        let waiting = async {
            wait_in_queue(store, create_request())
                .await
                .map(|grant| vec![grant])
                .map_err(|denied| (0, denied))
        };
        let result =
            Box::pin(super::surplus::wait_or_take_surplus(&limits, store, false, waiting)).await;
        return result.map(|mut grants| grants.remove(0)).map_err(|(_, denied)| denied);
    }
    wait_in_queue(store, create_request()).await
}

/// A wait for permits that a `poll` method can own. It allocates only if it queues, and dropping it
/// then costs no permit.
// The mutex is never locked. It only keeps the adapters `Sync`.
pub struct PermitWait<'a, T = Grant>(pub Option<Mutex<BoxFuture<'a, Result<T, Denied>>>>);

impl<T> Default for PermitWait<'_, T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<'a, T> PermitWait<'a, T> {
    /// The closures count only on the call that starts a wait.
    #[inline(always)]
    pub fn poll_grant(
        &mut self,
        context: &mut Context<'_>,
        try_bypass_queue: impl FnOnce() -> Option<T>,
        start_wait: impl FnOnce() -> BoxFuture<'a, Result<T, Denied>>,
    ) -> Poll<Result<T, Denied>> {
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

pub fn block_in_queue(store: &dyn QueueStore, request: WaitRequest) -> Result<Grant, Denied> {
    let (mut waiter, waker) = (Waiter::new(store, request), create_thread_waker());
    loop {
        match waiter.poll_progress(&waker, false) {
            WaitProgress::Finished(result) => return result,
            WaitProgress::SleepUntil(time) => store.park_until(time),
        }
    }
}

pub fn block_for_grant(
    store: &dyn QueueStore,
    permits: u64,
    timeout: u64,
) -> Result<Grant, Denied> {
    block_in_queue(
        store,
        WaitRequest::new(store, create_ticket(), permits, timeout, to_nanos(DEFAULT_SLACK)),
    )
}

/// Spends a unit of tokio's cooperative budget, so that a loop of calls that never wait still yields.
#[inline(always)]
pub fn poll_budget(_context: &mut Context<'_>) -> Poll<()> {
    #[cfg(feature = "tokio")]
    ready!(tokio::task::coop::poll_proceed(_context)).made_progress();
    Poll::Ready(())
}
