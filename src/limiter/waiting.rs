//! Calls that may wait: one inlined attempt, then the wait queue.

use std::borrow::Borrow;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::erased::{RateLimiter, Seal, get_timed_store};
use super::limit::{Limit, decide_request};
use crate::algorithm::Request;
use crate::outcome::{Denied, Grant};
use crate::wait::waiter::{PermitWait, block_for_grant, wait_for_grant};
use crate::wait::{TimedStore, can_bypass_queue};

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
        None => block_for_grant(limit.as_queue_store(), permits, timeout),
    }
}

/// `acquire_timeout` on a limiter of any type.
#[inline(always)]
pub fn acquire_erased(
    limiter: &impl RateLimiter,
    permits: u64,
    timeout: u64,
) -> impl Future<Output = Result<Grant, Denied>> + Send {
    let mut wait = PermitWait(None);
    poll_fn(
        #[inline(always)]
        move |context| {
            wait.poll_grant(
                context,
                #[inline(always)]
                || limiter.try_bypass_queue(permits, Seal(())),
                || Box::pin(wait_for_grant(get_timed_store(limiter), permits, timeout)),
            )
        },
    )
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
        self.wait.poll_grant(
            context,
            #[inline(always)]
            || try_bypass_queue(handle.borrow(), Request::new(permits, 0)),
            move || {
                Box::pin(async move { wait_for_grant(handle.borrow(), permits, timeout).await })
            },
        )
    }
}
