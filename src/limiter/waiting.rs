//! Calls that may wait: one inlined attempt, then the wait queue.

use std::borrow::Borrow;
use std::future::poll_fn;
use std::sync::{Mutex, PoisonError};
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

/// `acquire` on an `L`, which `handle` is or refers to.
#[inline(always)]
pub fn acquire<'a, L: Limit + TimedStore + 'a>(
    handle: impl Borrow<L> + Copy + Send + 'a,
    permits: u64,
    timeout: u64,
) -> impl Future<Output = Result<Grant, Denied>> + Send {
    let mut wait = PermitWait::default();
    poll_fn(
        #[inline(always)]
        move |context| {
            wait.poll_grant(handle.borrow(), permits, context, move || {
                Box::pin(async move { wait_for_grant(handle.borrow(), permits, timeout).await })
            })
        },
    )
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
