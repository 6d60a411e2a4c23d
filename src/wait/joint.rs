//! Waiting for several limits at once.
//!
//! The caller waits in the queue of the limit with the longest wait, and charges nothing else
//! meanwhile. When its turn comes it tries the other limits. If one refuses, it refunds the first
//! and moves to that one's queue. So it holds up nobody on a limit that it is not waiting for, and
//! no two queue locks are ever held together.

use super::TimedStore;
use super::queue::{Suspension, run_refund_with_waiters};
use super::waiter::wait_in_queue;
use crate::outcome::{Denied, Grant, NEVER};

/// After this many queues, a caller that loses to single-limit waiters reserves behind the first of
/// them. Otherwise two saturated limits could send it back and forth for ever.
const MAX_QUEUE_CHANGES: usize = 2;

#[derive(Clone, Copy)]
pub struct JointLimit<'a> {
    pub store: &'a dyn TimedStore,
    pub permits: u64,
    pub timeout: u64,
}

/// A grant for each limit, or the refusal with the index of the limit that caused it.
pub type JointResult = Result<Vec<Grant>, (usize, Denied)>;

/// Refunds its grants unless they are taken out.
struct HeldGrants<'a>(&'a [JointLimit<'a>], Vec<Grant>);

impl Drop for HeldGrants<'_> {
    fn drop(&mut self) {
        for (limit, grant) in
            self.0.iter().zip(&self.1).filter(|(_, grant)| grant.get_permits() > 0)
        {
            run_refund_with_waiters(limit.store, || limit.store.refund_grant(grant));
        }
    }
}

/// The queue to wait in first, unless nobody waits and every limit is ready.
fn find_bottleneck(limits: &[JointLimit<'_>]) -> Result<Option<usize>, (usize, Denied)> {
    let (mut bottleneck, mut refusal) = (None, None);
    for (index, &JointLimit { store, permits, timeout }) in
        limits.iter().enumerate().filter(|(_, limit)| limit.permits > 0)
    {
        let has_waiters = store.has_waiters();
        let (now, ready_time) = if has_waiters {
            store.open_queue().estimate_ready_time(store, permits)
        } else {
            store.get_ready_time(0, permits)
        };
        match ready_time.check_wait(now, timeout) {
            Ok(wait) => {
                bottleneck = bottleneck.max((wait > 0 || has_waiters).then_some((wait, index)))
            }
            Err(denied) => refusal = refusal.max(Some((denied.wait, index))),
        }
    }
    match refusal.map(|refusal| refusal.max(bottleneck.unwrap_or_default())) {
        Some((wait, index)) => Err((index, Denied { wait })),
        None => Ok(bottleneck.map(|(_, index)| index)),
    }
}

/// `reserve_others(skipped_index, max_wait)` charges every limit but one, all or nothing. It must
/// start the charge before it returns its future.
pub async fn acquire_jointly<F: Future<Output = JointResult>>(
    limits: &[JointLimit<'_>],
    reserve_others: impl Fn(Option<usize>, u64) -> F,
) -> JointResult {
    let timer = limits[0].store;
    let started_at = timer.read_time();
    let get_timeout = |limit: &JointLimit<'_>| match limit.timeout {
        NEVER => NEVER,
        timeout => timeout.saturating_sub(timer.read_time().saturating_sub(started_at)),
    };
    let (mut bottleneck, mut max_wait) = (find_bottleneck(limits)?, 0);
    for queue_changes in 0.. {
        let mut held = HeldGrants(limits, limits.iter().map(|_| Grant::EMPTY).collect());
        let mut stale_index = None;
        if let Some(index) = bottleneck {
            let JointLimit { store, permits, .. } = limits[index];
            let timed = wait_in_queue(store, permits, get_timeout(&limits[index]), true)
                .await
                .map_err(|denied| (index, denied))?;
            held.1[index] = timed.grant;
            // A grant that is long overdue is made again, so that all fall due together.
            let lateness = store.read_time().saturating_sub(timed.due);
            stale_index =
                bottleneck.take_if(|_| lateness > store.open_queue().get_lateness_allowance());
        }
        let reserving = {
            // Other joint waiters' reservations yield, or each could block the other for ever.
            let must_yield = |(index, limit): &(usize, &JointLimit<'_>)| {
                Some(*index) != bottleneck
                    && limit.store.has_waiters()
                    && (Some(*index) == stale_index
                        || limit.store.open_queue().is_head_joint() == Some(true))
            };
            let _suspensions: Vec<_> = limits
                .iter()
                .enumerate()
                .filter(must_yield)
                .map(|(_, limit)| Suspension::new(limit.store, 0))
                .collect();
            if let Some(index) = stale_index {
                limits[index]
                    .store
                    .refund_grant(&std::mem::replace(&mut held.1[index], Grant::EMPTY));
            }
            reserve_others(bottleneck, std::mem::take(&mut max_wait))
        };
        let refused_index = match reserving.await {
            Err((index, Denied::FOREVER)) => return Err((index, Denied::FOREVER)),
            Err((index, _)) => index,
            Ok(grants) => {
                let delay = grants.iter().map(|grant| grant.delay).max().unwrap_or(0);
                let due = timer.read_time().saturating_add(delay);
                for (index, grant) in
                    grants.into_iter().enumerate().filter(|(index, _)| Some(*index) != bottleneck)
                {
                    held.1[index] = grant;
                }
                while timer.read_time() < due {
                    timer.sleep_until(due).await;
                }
                let is_paused = |limit: &JointLimit<'_>| {
                    limit.permits > 0 && limit.store.get_pause_end() > limit.store.read_time()
                };
                let Some(index) = limits.iter().position(|limit| delay > 0 && is_paused(limit))
                else {
                    let mut grants = std::mem::take(&mut held.1);
                    let waited = if queue_changes == 0 && bottleneck.or(stale_index).is_none() {
                        0
                    } else {
                        due.saturating_sub(started_at)
                    };
                    grants
                        .iter_mut()
                        .for_each(|grant| grant.delay = waited.max(grant.delay.min(1)));
                    return Ok(grants);
                };
                index
            }
        };
        let store = limits[refused_index].store;
        let is_starved = queue_changes >= MAX_QUEUE_CHANGES
            && bottleneck.is_some()
            && store.has_waiters()
            && store.open_queue().is_head_joint() == Some(false);
        if is_starved {
            max_wait = limits.iter().map(get_timeout).min().unwrap_or(0);
        }
        bottleneck = (!is_starved).then_some(refused_index);
    }
    unreachable!("the loop ends only by returning")
}
