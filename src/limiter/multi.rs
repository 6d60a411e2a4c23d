//! Several limiters, each with its own cost.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::{poll_fn, ready};

use super::erased::{RateLimiter, SyncRateLimiter, get_limit, get_timed_store};
use super::limit::Limit;
use crate::algorithm::{Decision, Request};
use crate::outcome::{Denied, Grant, NEVER};
use crate::store::member::LockMode;
use crate::store::multi::{Participants, Probe, reserve_all};
use crate::store::settlement::Adjustment;
use crate::wait::can_bypass_queue;
use crate::wait::joint::{JointLimit, JointResult, acquire_jointly};
use crate::wait::waiter::poll_budget;

/// Up to this many limiters are compared in pairs, which is faster than hashing them.
const MAX_PAIRWISE_COUNT: usize = 16;

/// One limiter's part of a request.
pub struct Charge<'a> {
    limit: &'a dyn Limit,
    permits: u64,
    /// The charge that holds this one's permits: the first to the same limiter.
    first_index: usize,
    /// The probe's timestamp.
    now: Option<u64>,
    pub grant: Grant,
}

impl<'a> Charge<'a> {
    #[inline(always)]
    pub fn new(limit: &'a dyn Limit, permits: u64) -> Self {
        Self { limit, permits, first_index: 0, now: None, grant: Grant::EMPTY }
    }
}

struct JointRequest<'a, 'b> {
    charges: &'a mut [Charge<'b>],
    max_wait: u64,
    /// The charge with the longest wait, or whose commit was tried last.
    blocking_index: usize,
}

impl Participants for JointRequest<'_, '_> {
    type Error = Infallible;

    #[inline(always)]
    fn get_count(&self) -> usize {
        self.charges.len()
    }

    #[inline(always)]
    fn probe_request(&mut self) -> Result<Probe, Infallible> {
        let mut joint = Probe::ready(None);
        for (index, charge) in self.charges.iter_mut().enumerate() {
            if charge.permits > 0 {
                let probe = charge.limit.probe_request(charge.permits, self.max_wait);
                charge.now = probe.now;
                joint.is_admitted &= probe.is_admitted;
                if probe.wait > joint.wait {
                    (self.blocking_index, joint.wait) = (index, probe.wait);
                }
            }
        }
        Ok(joint)
    }

    #[inline(always)]
    fn commit_request(&mut self, index: usize, wait: u64) -> Result<Decision<()>, Infallible> {
        let Charge { limit, permits, now, grant, .. } = &mut self.charges[index];
        self.blocking_index = index;
        let decision = match wait {
            0 => limit.try_acquire_now(*permits, *now),
            _ => limit.try_reserve(
                Request::new(*permits, 0).delay_by(now.unwrap_or_else(|| limit.read_time()), wait),
            ),
        };
        Ok(decision.map(|granted| *grant = granted))
    }

    #[inline(always)]
    fn roll_back_request(&mut self, index: usize) {
        let grant = std::mem::replace(&mut self.charges[index].grant, Grant::EMPTY);
        self.charges[index].limit.adjust_limit(Adjustment::refund_whole(&grant, LockMode::Bounded));
    }
}

/// Charges all of `charges` or none. No limiter may have permits in two of them. A refusal has the
/// index of the one whose wait is longest.
#[inline(always)]
pub fn reserve_charges(charges: &mut [Charge<'_>], max_wait: u64) -> Result<(), (usize, Denied)> {
    let mut request = JointRequest { charges, max_wait, blocking_index: 0 };
    let Ok(decision) = reserve_all(&mut request, max_wait);
    decision.map_err(|denied| (request.blocking_index, denied))
}

/// Waits for each limiter's permits, within its timeout. No limiter may have permits twice.
pub async fn wait_for_charges(requests: &[(&dyn RateLimiter, u64, u64)]) -> JointResult {
    let limits: Vec<_> = (requests.iter())
        .map(|&(limiter, permits, timeout)| JointLimit {
            store: get_timed_store(limiter),
            permits,
            timeout,
        })
        .collect();
    let reserve_others = |skipped_index, max_wait| {
        let mut charges: Vec<_> = (requests.iter().enumerate())
            .map(|(index, &(limiter, permits, _))| {
                Charge::new(
                    get_limit(limiter),
                    if skipped_index == Some(index) { 0 } else { permits },
                )
            })
            .collect();
        let decision = reserve_charges(&mut charges, max_wait);
        ready(decision.map(|()| charges.into_iter().map(|charge| charge.grant).collect()))
    };
    acquire_jointly(&limits, reserve_others).await
}

/// Sums each limiter's permits in its first charge.
#[inline(always)]
fn merge_charges(charges: &mut [Charge<'_>]) {
    let mut first_indices = (charges.len() > MAX_PAIRWISE_COUNT).then(HashMap::new);
    for index in 0..charges.len() {
        let limit = charges[index].limit;
        let is_same = |other: &Charge<'_>| {
            other.limit.get_state_id() == limit.get_state_id()
                && other.limit.compute_key_id() == limit.compute_key_id()
        };
        let first_index = match &mut first_indices {
            None => charges[..index].iter().position(is_same).unwrap_or(index),
            Some(map) => {
                *map.entry((limit.get_state_id(), limit.compute_key_id())).or_insert(index)
            }
        };
        let permits = std::mem::take(&mut charges[index].permits);
        charges[first_index].permits = charges[first_index].permits.saturating_add(permits);
        charges[index].first_index = first_index;
    }
}

#[inline(always)]
fn reserve_merged(charges: &mut [Charge<'_>]) -> Result<(), Denied> {
    merge_charges(charges);
    reserve_charges(charges, 0).map_err(|(_, denied)| denied)
}

#[inline(always)]
fn split_grant(charges: &[Charge<'_>], index: usize, permits: u64) -> Grant {
    charges[charges[index].first_index].grant.split_permits(permits)
}

#[inline(always)]
fn can_bypass_queues(requests: &[(&dyn RateLimiter, u64)]) -> bool {
    requests.iter().all(|&(limiter, permits)| can_bypass_queue(get_limit(limiter), permits))
}

async fn wait_for_merged(requests: &[(&dyn RateLimiter, u64)]) -> Result<Vec<Grant>, Denied> {
    let (merged, first_indices): (Vec<_>, Vec<_>) = {
        let mut charges: Vec<_> = requests
            .iter()
            .map(|&(limiter, permits)| Charge::new(get_limit(limiter), permits))
            .collect();
        merge_charges(&mut charges);
        (requests.iter().zip(charges))
            .map(|((limiter, _), charge)| ((*limiter, charge.permits, NEVER), charge.first_index))
            .unzip()
    };
    let grants = wait_for_charges(&merged).await.map_err(|(_, denied)| denied)?;
    let pairs = requests.iter().zip(first_indices);
    Ok(pairs.map(|((_, permits), index)| grants[index].split_permits(*permits)).collect())
}

/// Takes permits from several limiters, each with its own cost: from all of them, or from none.
///
/// The grants are in the order of `requests`. A limiter that appears twice is charged the sum.
///
/// ```
/// use atomic_limiter::{Limiter, Rate, SlidingWindow, TokenBucket, try_acquire_all};
///
/// let requests = Limiter::new(SlidingWindow::new(Rate::per_minute(500)));
/// let tokens = Limiter::new(TokenBucket::new(Rate::per_day(6_000)));
/// let [_, estimate] = try_acquire_all([(&requests, 1), (&tokens, 4_000)])?;
/// assert!(try_acquire_all([(&requests, 1), (&tokens, 4_000)]).is_err());
/// assert_eq!(requests.available(), 499);
/// tokens.settle_grant(estimate, 500);
/// # Ok::<(), atomic_limiter::Denied>(())
/// ```
///
/// # Errors
/// If any limiter lacks the permits. `retry_after` is the longest wait.
#[inline(always)]
pub fn try_acquire_all<const N: usize>(
    requests: [(&dyn SyncRateLimiter, u64); N],
) -> Result<[Grant; N], Denied> {
    let mut charges = requests.map(|(limiter, permits)| Charge::new(get_limit(limiter), permits));
    reserve_merged(&mut charges)?;
    Ok(std::array::from_fn(|index| split_grant(&charges, index, requests[index].1)))
}

/// As [`try_acquire_all`], but waits until every limit holds at the same moment.
///
/// While it waits for one limiter it holds up nobody on the others. Dropping the future leaves no
/// charge.
///
/// ```
/// use atomic_limiter::{Denied, LeakyBucket, Limiter, RateLimiter, acquire_all};
///
/// async fn fetch_page(global: &dyn RateLimiter, host: &dyn RateLimiter) -> Result<(), Denied> {
///     acquire_all([(global, 1), (host, 1)]).await?;
///     Ok(())
/// }
/// ```
///
/// # Errors
/// If a cost can never fit, or a leaky bucket's queue would overflow.
pub async fn acquire_all<const N: usize>(
    requests: [(&dyn RateLimiter, u64); N],
) -> Result<[Grant; N], Denied> {
    poll_fn(poll_budget).await;
    if can_bypass_queues(&requests)
        && let Ok(grants) =
            try_acquire_all(requests.map(|(limiter, permits)| (limiter as _, permits)))
    {
        return Ok(grants);
    }
    let grants = Box::pin(wait_for_merged(&requests)).await?;
    Ok(grants.try_into().expect("there is a grant for each request"))
}

/// As [`try_acquire_all`], for a number of limiters that is known only at run time.
///
/// ```
/// use atomic_limiter::{Limiter, Rate, TokenBucket, try_acquire_all_iter};
///
/// let limiters: Vec<_> = (1..=3).map(|count| Limiter::new(TokenBucket::new(Rate::per_hour(count)))).collect();
/// assert!(try_acquire_all_iter(limiters.iter().map(|limiter| (limiter, 2))).is_err());
/// assert_eq!(try_acquire_all_iter(limiters.iter().map(|limiter| (limiter, 1)))?.len(), 3);
/// # Ok::<(), atomic_limiter::Denied>(())
/// ```
///
/// # Errors
/// As [`try_acquire_all`].
pub fn try_acquire_all_iter<L: SyncRateLimiter>(
    requests: impl IntoIterator<Item = (L, u64)>,
) -> Result<Vec<Grant>, Denied> {
    let requests: Vec<_> = requests.into_iter().collect();
    let mut charges: Vec<_> = requests
        .iter()
        .map(|(limiter, permits)| Charge::new(get_limit(limiter), *permits))
        .collect();
    reserve_merged(&mut charges)?;
    Ok((0..requests.len()).map(|index| split_grant(&charges, index, requests[index].1)).collect())
}

/// As [`acquire_all`], for a number of limiters that is known only at run time.
///
/// ```
/// use atomic_limiter::{AnyLimiter, Denied, Grant, acquire_all_iter};
///
/// async fn wait_for_each(limiters: &[AnyLimiter], cost: u64) -> Result<Vec<Grant>, Denied> {
///     acquire_all_iter(limiters.iter().map(|limiter| (limiter, cost))).await
/// }
/// ```
///
/// # Errors
/// As [`acquire_all`].
pub fn acquire_all_iter<L: RateLimiter, I: IntoIterator<Item = (L, u64)>>(
    requests: I,
) -> impl Future<Output = Result<Vec<Grant>, Denied>> + Send {
    // Collected first, so that the future is `Send` whatever the iterator is.
    let requests: Vec<_> = requests.into_iter().collect();
    async move {
        poll_fn(poll_budget).await;
        let requests: Vec<_> = requests
            .iter()
            .map(|(limiter, permits)| (limiter as &dyn RateLimiter, *permits))
            .collect();
        if can_bypass_queues(&requests)
            && let Ok(grants) = try_acquire_all_iter(requests.iter().copied())
        {
            return Ok(grants);
        }
        wait_for_merged(&requests).await
    }
}
