//! Calls that may wait: one inlined attempt, then the wait queue.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use super::limit::{Limit, decide_request};
use crate::algorithm::Request;
use crate::outcome::{Denied, Grant};
use crate::wait::waiter::{block_in_queue, poll_budget, wait_in_queue};
use crate::wait::{BoxFuture, TimedStore, can_bypass_queue};

/// The grant, if nobody is waiting and the permits are there.
#[inline(always)]
pub fn try_bypass_queue(limit: &(impl Limit + ?Sized), request: Request) -> Option<Grant> {
    if can_bypass_queue(limit, request.permits) {
        decide_request(limit, request).ok()
    } else {
        None
    }
}

#[inline(always)]
pub fn acquire_blocking(
    limit: &(impl Limit + ?Sized),
    permits: u64,
    timeout: u64,
) -> Result<Grant, Denied> {
    match try_bypass_queue(limit, Request::new(permits, 0)) {
        Some(grant) => Ok(grant),
        None => block_in_queue(limit.as_queue_store(), permits, timeout),
    }
}

/// The future of `acquire` on an `L`, which it holds as an `H`. Unlike `poll_fn`, it is always inlined.
pub struct Acquire<'a, L, H> {
    handle: H,
    permits: u64,
    timeout: u64,
    wait: PermitWait<'a>,
    limit_type: PhantomData<fn() -> L>,
}

impl<L, H> Unpin for Acquire<'_, L, H> {}

impl<L, H> Acquire<'_, L, H> {
    #[inline(always)]
    pub fn new(handle: H, permits: u64, timeout: u64) -> Self {
        Self { handle, permits, timeout, wait: PermitWait(None), limit_type: PhantomData }
    }
}

impl<'a, L: Limit + TimedStore + 'a, H: Borrow<L> + Copy + Send + 'a> Future for Acquire<'a, L, H> {
    type Output = Result<Grant, Denied>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { handle, permits, timeout, .. } = *self;
        self.wait.poll_grant(handle.borrow(), permits, context, move || {
            Box::pin(async move { wait_for_grant(handle.borrow(), permits, timeout).await })
        })
    }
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
    /// `permits` counts only on the call that starts a wait.
    #[inline(always)]
    pub fn poll_grant(
        &mut self,
        limit: &(impl Limit + ?Sized),
        permits: u64,
        context: &mut Context<'_>,
        start_wait: impl FnOnce() -> BoxFuture<'a, Result<Grant, Denied>>,
    ) -> Poll<Result<Grant, Denied>> {
        if self.0.is_none() {
            ready!(poll_budget(context));
            if let Some(grant) = try_bypass_queue(limit, Request::new(permits, 0)) {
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
