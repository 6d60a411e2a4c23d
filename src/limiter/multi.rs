//! Several limiters, each with its own cost.

#[cfg(feature = "redis")]
mod remote;

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::iter::zip;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::erased::{RateLimiter, SyncRateLimiter, get_limit, get_timed_store};
use super::limit::Limit;
use crate::algorithm::{Decision, Request};
use crate::outcome::{Denied, Grant, NEVER};
use crate::store::multi::{Commitments, Participants, Probe, reserve_all};
use crate::store::{Adjustment, LockMode};
use crate::wait::can_bypass_queue;
use crate::wait::joint::{JointLimit, acquire_jointly};
use crate::wait::waiter::{PermitWait, poll_budget};

/// Up to this many limiters are compared in pairs, which is faster than hashing them.
const MAX_PAIRWISE_COUNT: usize = 16;

/// What a joint request keeps for one of its limiters. The limiters are in a slice of their own, which is
/// never written, so that the compiler can resolve the virtual calls on an array of them.
pub struct Charge {
    permits: u64,
    /// An earlier charge to the same limiter, which has taken over the permits.
    first_index: Option<usize>,
    /// As [`Probe::now`].
    now: u64,
    decision: Decision<Grant>,
}

impl Charge {
    #[inline(always)]
    pub fn new<L>(&(_, permits): &(L, u64)) -> Self {
        Self { permits, first_index: None, now: NEVER, decision: Ok(Grant::EMPTY) }
    }

    #[inline(always)]
    pub fn take_grant(&mut self) -> Grant {
        let decision = std::mem::replace(&mut self.decision, Err(Denied::FOREVER));
        decision.expect("every charge has been granted")
    }
}

struct JointRequest<'a, L> {
    requests: &'a [(L, u64)],
    charges: &'a mut [Charge],
    max_wait: u64,
    /// The charge with the longest wait, or whose commit was tried last.
    blocking_index: usize,
}

impl<L: SyncRateLimiter> Participants for JointRequest<'_, L> {
    #[inline(always)]
    fn probe_request(&mut self) -> Result<Probe, Infallible> {
        let mut joint = Probe::ready(NEVER);
        for (index, Charge { permits, now, .. }) in self.charges.iter_mut().enumerate() {
            if *permits > 0 {
                let probe =
                    get_limit(&self.requests[index].0).probe_request(*permits, self.max_wait);
                *now = probe.now;
                joint.is_admitted &= probe.is_admitted;
                if probe.wait > joint.wait {
                    (self.blocking_index, joint.wait) = (index, probe.wait);
                }
            }
        }
        Ok(joint)
    }
}

impl<L: SyncRateLimiter> Commitments for JointRequest<'_, L> {
    type Error = Infallible;

    #[inline(always)]
    fn commit_request(&mut self, index: usize, wait: u64) -> Result<Decision<()>, Infallible> {
        let Charge { permits, now, decision, .. } = &mut self.charges[index];
        let limit = get_limit(&self.requests[index].0);
        let now = Some(*now).filter(|now| *now != NEVER);
        let delay = |now: u64| Request::new(*permits, 0).delay_by(now, wait);
        self.blocking_index = index;
        match wait {
            0 => *decision = limit.try_acquire_now(*permits, now),
            _ => *decision = limit.try_reserve(delay(now.unwrap_or_else(|| limit.read_time()))),
        }
        Ok(decision.as_ref().map(drop).map_err(|denied| *denied))
    }

    #[inline(always)]
    fn roll_back_request(&mut self, index: usize) {
        let grant = self.charges[index].take_grant();
        let refund = Adjustment::refund_whole(&grant, LockMode::Bounded);
        get_limit(&self.requests[index].0).adjust_limit(refund);
    }
}

/// A refusal has the index of the charge whose wait is longest.
pub type JointDecision = Result<(), (usize, Denied)>;

/// Charges all of `charges` or none. No limiter may have permits in two of them.
#[inline(always)]
pub fn reserve_charges(
    requests: &[(impl SyncRateLimiter, u64)],
    charges: &mut [Charge],
    max_wait: u64,
) -> JointDecision {
    let mut request = JointRequest { requests, charges, max_wait, blocking_index: 0 };
    let Ok(decision) = reserve_all(&mut request, requests.len(), max_wait);
    decision.map_err(|denied| (request.blocking_index, denied))
}

fn collect_grants(mut charges: Vec<Charge>) -> Vec<Grant> {
    charges.iter_mut().map(Charge::take_grant).collect()
}

/// Moves each limiter's permits to its first charge.
#[inline(always)]
fn merge_charges<L: SyncRateLimiter>(requests: &[(L, u64)], charges: &mut [Charge]) {
    let mut first_indices = None;
    for (index, (limiter, permits)) in requests.iter().enumerate() {
        let limit = get_limit(limiter);
        let is_same = |(other, _): &(L, u64)| {
            let other = get_limit(other);
            other.get_state_id() == limit.get_state_id()
                && other.compute_key_id() == limit.compute_key_id()
        };
        // The length is tested here, so that an array of a few compiles to no hashing.
        let first_index = if requests.len() <= MAX_PAIRWISE_COUNT {
            requests[..index].iter().position(is_same).unwrap_or(index)
        } else {
            let identity = (limit.get_state_id(), limit.compute_key_id());
            *first_indices.get_or_insert_with(HashMap::new).entry(identity).or_insert(index)
        };
        if first_index < index {
            charges[first_index].permits = charges[first_index].permits.saturating_add(*permits);
            (charges[index].permits, charges[index].first_index) = (0, Some(first_index));
        }
    }
}

/// Undoes [`merge_charges`] for the grants.
#[inline(always)]
fn split_grants<L>(requests: &[(L, u64)], charges: &mut [Charge]) {
    for (index, (_, permits)) in requests.iter().enumerate() {
        if let Some(first_index) = charges[index].first_index
            && let Ok(grant) = &mut charges[first_index].decision
        {
            charges[index].decision = Ok(grant.split_off(*permits));
        }
    }
}

#[inline(always)]
fn try_acquire_charges(
    requests: &[(impl SyncRateLimiter, u64)],
    charges: &mut [Charge],
) -> Result<(), Denied> {
    merge_charges(requests, charges);
    reserve_charges(requests, charges, 0).map_err(|(_, denied)| denied)?;
    split_grants(requests, charges);
    Ok(())
}

#[inline(always)]
fn can_bypass_queues(requests: &[(impl SyncRateLimiter, u64)]) -> bool {
    requests.iter().all(|(limiter, permits)| can_bypass_queue(get_limit(limiter), *permits))
}

/// Waits for limiters that may repeat.
async fn wait_for_all(requests: &[(impl RateLimiter, u64)]) -> Result<Vec<Grant>, Denied> {
    #[cfg(feature = "redis")]
    if remote::has_remote_key(requests)
        && can_bypass_queues(requests)
        && let Ok(grants) = Box::pin(remote::try_acquire_mixed(requests)).await
    {
        return Ok(grants);
    }
    let create_charges = || {
        let mut charges: Vec<_> = requests.iter().map(Charge::new).collect();
        merge_charges(requests, &mut charges);
        charges
    };
    let limits = zip(requests, create_charges()).map(|((limiter, _), Charge { permits, .. })| {
        JointLimit { store: get_timed_store(limiter), permits, timeout: NEVER }
    });
    let grants =
        acquire_jointly(&limits.collect::<Box<[_]>>()).await.map_err(|(_, denied)| denied)?;
    let mut charges = create_charges();
    zip(&mut charges, grants).for_each(|(charge, grant)| charge.decision = Ok(grant));
    split_grants(requests, &mut charges);
    Ok(collect_grants(charges))
}

/// Takes permits from several limiters, each with its own cost: from all of them, or from none.
///
/// The grants are in the order of `requests`. A limiter that appears twice is charged the sum.
/// With a key on Redis, it blocks the thread until the server replies.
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
    let requests = requests.map(|(limiter, permits)| (get_limit(limiter), permits));
    try_acquire_array(requests, |denied| {
        let grants = decide_refused(requests.into_iter(), denied)?;
        Ok(grants.try_into().expect("each request has a grant"))
    })
}

/// A key on Redis refuses every probe, so that other limiters pay nothing for it.
#[inline(always)]
fn decide_refused(
    _requests: impl Iterator<Item = (impl SyncRateLimiter, u64)> + Clone,
    denied: Denied,
) -> Result<Vec<Grant>, Denied> {
    #[cfg(feature = "redis")]
    if _requests.clone().any(|request| remote::has_remote_key(&[request])) {
        return remote::block_for_mixed(_requests.collect());
    }
    Err(denied)
}

#[inline(always)]
fn try_acquire_array<const N: usize>(
    requests: [(&dyn Limit, u64); N],
    handle_refusal: impl FnOnce(Denied) -> Result<[Grant; N], Denied>,
) -> Result<[Grant; N], Denied> {
    let mut charges = requests.each_ref().map(Charge::new);
    match try_acquire_charges(&requests, &mut charges) {
        Ok(()) => Ok(charges.each_mut().map(Charge::take_grant)),
        Err(denied) => handle_refusal(denied),
    }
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
#[inline(always)]
pub fn acquire_all<const N: usize>(
    requests: [(&dyn RateLimiter, u64); N],
) -> impl Future<Output = Result<[Grant; N], Denied>> + Send {
    AcquireAll { requests, wait: PermitWait(None) }
}

/// Unlike an `async fn`, it is always inlined, so that the compiler can resolve its virtual calls.
struct AcquireAll<'a, const N: usize> {
    requests: [(&'a dyn RateLimiter, u64); N],
    wait: PermitWait<'a, [Grant; N]>,
}

impl<const N: usize> Future for AcquireAll<'_, N> {
    type Output = Result<[Grant; N], Denied>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let requests = self.requests;
        self.wait.poll_grant(
            context,
            #[inline(always)]
            move || {
                let requests = requests.map(|(limiter, permits)| (get_limit(limiter), permits));
                if can_bypass_queues(&requests) {
                    try_acquire_array(requests, Err).ok()
                } else {
                    None
                }
            },
            move || {
                Box::pin(async move {
                    Ok(wait_for_all(&requests).await?.try_into().expect("each request has a grant"))
                })
            },
        )
    }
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
    let borrowed = requests.iter().map(|(limiter, permits)| (limiter, *permits));
    try_acquire_slice(&requests).or_else(|denied| decide_refused(borrowed, denied))
}

fn try_acquire_slice(requests: &[(impl SyncRateLimiter, u64)]) -> Result<Vec<Grant>, Denied> {
    let mut charges: Vec<_> = requests.iter().map(Charge::new).collect();
    try_acquire_charges(requests, &mut charges).map(|()| collect_grants(charges))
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
        if can_bypass_queues(&requests)
            && let Ok(grants) = try_acquire_slice(&requests)
        {
            return Ok(grants);
        }
        wait_for_all(&requests).await
    }
}
