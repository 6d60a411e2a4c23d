//! Calls that may wait: one inlined attempt, then the wait queue.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::access::StoreAccess;
use crate::clock::{Clock, Timer};
use crate::outcome::{Denied, Grant};
use crate::wait::BoxFuture;
use crate::wait::waiter::{block_in_queue, poll_budget, wait_in_queue};

/// The grant, if nobody is waiting and the permits are there.
#[inline(always)]
fn try_skip_queue(limiter: &impl StoreAccess, permits: u64) -> Option<Grant> {
    if permits > 0 && limiter.is_queue_active() {
        None
    } else {
        limiter.reserve_within(permits, 0).ok()
    }
}

#[inline(always)]
pub fn acquire_blocking(
    limiter: &impl StoreAccess,
    permits: u64,
    timeout: u64,
) -> Result<Grant, Denied> {
    if let Some(grant) = try_skip_queue(limiter, permits) {
        return Ok(grant);
    }
    let timeline = limiter.get_timeline();
    block_in_queue(limiter, permits, timeout, &|time| {
        timeline.clock.park_until(timeline.to_reading(time))
    })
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
    L: StoreAccess<Clock: Timer> + Sync + 'a,
    H: Borrow<L> + Copy + Send + 'a,
{
    type Output = Result<Grant, Denied>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { limiter, permits, timeout, .. } = *self;
        if self.queued.is_none() {
            ready!(poll_budget(context));
            if let Some(grant) = try_skip_queue(limiter.borrow(), permits) {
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
