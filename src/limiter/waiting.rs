//! Calls that may wait: one inlined attempt, then the wait queue.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::limit::Limit;
use crate::algorithm::Request;
use crate::outcome::{Denied, Grant};
use crate::wait::waiter::{block_in_queue, poll_budget, wait_in_queue};
use crate::wait::{BoxFuture, TimedStore, can_bypass_queue};

/// The grant, if nobody is waiting and the permits are there.
#[inline(always)]
pub fn try_bypass_queue(limit: &(impl Limit + ?Sized), request: Request) -> Option<Grant> {
    if can_bypass_queue(limit, request.permits) { limit.try_reserve(request).ok() } else { None }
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

/// The future of `acquire` on an `L`, which it holds as an `H`. It allocates only if it waits.
pub struct Acquire<'a, L, H> {
    limiter: H,
    permits: u64,
    timeout: u64,
    queued: Option<BoxFuture<'a, Result<Grant, Denied>>>,
    limiter_type: PhantomData<fn() -> L>,
}

impl<L, H> Unpin for Acquire<'_, L, H> {}

impl<L, H> Acquire<'_, L, H> {
    #[inline(always)]
    pub fn new(limiter: H, permits: u64, timeout: u64) -> Self {
        Self { limiter, permits, timeout, queued: None, limiter_type: PhantomData }
    }
}

impl<'a, L, H> Future for Acquire<'a, L, H>
where
    L: Limit + TimedStore + 'a,
    H: Borrow<L> + Copy + Send + 'a,
{
    type Output = Result<Grant, Denied>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { limiter, permits, timeout, .. } = *self;
        if self.queued.is_none() {
            ready!(poll_budget(context));
            if let Some(grant) = try_bypass_queue(limiter.borrow(), Request::new(permits, 0)) {
                return Poll::Ready(Ok(grant));
            }
        }
        let queued = self.queued.get_or_insert_with(|| {
            Box::pin(async move {
                let limiter: &L = limiter.borrow();
                wait_in_queue(limiter, permits, timeout, false).await.map(|timed| timed.grant)
            })
        });
        queued.as_mut().poll(context)
    }
}
