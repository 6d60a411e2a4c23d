//! Several limiters, each with its own cost.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::{poll_fn, ready};

use super::erased::{RateLimiter, SyncRateLimiter, get_limit, get_timed_store};
use crate::algorithm::{Decision, Request};
use crate::outcome::{Denied, Grant, NEVER};
use crate::store::multi::{Participants, Probe, reserve_all};
use crate::store::{Adjustment, LockMode};
use crate::wait::can_bypass_queue;
use crate::wait::joint::{JointLimit, acquire_jointly};
use crate::wait::waiter::poll_budget;

/// Up to this many limiters are compared in pairs, which is faster than hashing them.
const MAX_PAIRWISE_COUNT: usize = 16;

/// One limiter's part of a request.
pub struct Charge<'a, L: ?Sized> {
    limiter: &'a L,
    permits: u64,
    /// The index of an earlier charge to the same limiter, and the permits that moved to it.
    merged: Option<(usize, u64)>,
    /// The probe's timestamp.
    now: Option<u64>,
    pub grant: Grant,
}

impl<'a, L: ?Sized> Charge<'a, L> {
    #[inline(always)]
    pub fn new((limiter, permits): (&'a L, u64)) -> Self {
        Self { limiter, permits, merged: None, now: None, grant: Grant::EMPTY }
    }
}

struct JointRequest<'a, 'b, L: ?Sized> {
    charges: &'a mut [Charge<'b, L>],
    max_wait: u64,
    /// The charge with the longest wait, or whose commit was tried last.
    blocking_index: usize,
}

impl<L: SyncRateLimiter + ?Sized> Participants for JointRequest<'_, '_, L> {
    type Error = Infallible;

    #[inline(always)]
    fn probe_request(&mut self) -> Result<Probe, Infallible> {
        let mut joint = Probe::ready(None);
        for (index, charge) in self.charges.iter_mut().enumerate() {
            if charge.permits > 0 {
                let probe = get_limit(charge.limiter).probe_request(charge.permits, self.max_wait);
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
        let Charge { limiter, permits, now, grant, .. } = &mut self.charges[index];
        let limit = get_limit(*limiter);
        let delay = |now: u64| Request::new(*permits, 0).delay_by(now, wait);
        self.blocking_index = index;
        let decision = match wait {
            0 => limit.try_acquire_now(*permits, *now),
            _ => limit.try_reserve(delay(now.unwrap_or_else(|| limit.read_time()))),
        };
        Ok(decision.map(|granted| *grant = granted))
    }

    #[inline(always)]
    fn roll_back_request(&mut self, index: usize) {
        let grant = std::mem::replace(&mut self.charges[index].grant, Grant::EMPTY);
        let refund = Adjustment::refund_whole(&grant, LockMode::Bounded);
        get_limit(self.charges[index].limiter).adjust_limit(refund);
    }
}

/// A refusal has the index of the charge whose wait is longest.
pub type JointDecision = Result<(), (usize, Denied)>;

/// Charges all of `charges` or none. No limiter may have permits in two of them.
#[inline(always)]
pub fn reserve_charges(
    charges: &mut [Charge<impl SyncRateLimiter + ?Sized>],
    max_wait: u64,
) -> JointDecision {
    let count = charges.len();
    let mut request = JointRequest { charges, max_wait, blocking_index: 0 };
    let Ok(decision) = reserve_all(&mut request, count, max_wait);
    decision.map_err(|denied| (request.blocking_index, denied))
}

/// As [`reserve_charges`], but waits for each limiter up to the timeout for its index.
pub async fn wait_for_charges(
    charges: &mut [Charge<'_, impl RateLimiter + ?Sized>],
    get_timeout: impl Fn(usize) -> u64,
) -> JointDecision {
    let (mut limits, mut requests) = (Vec::new(), Vec::new());
    for (index, &Charge { limiter, permits, .. }) in charges.iter().enumerate() {
        let (store, timeout) = (get_timed_store(limiter), get_timeout(index));
        limits.push(JointLimit { store, permits, timeout });
        requests.push((limiter, permits));
    }
    let reserve_others = |skipped_index: Option<usize>, max_wait| {
        let mut others: Vec<_> = requests.iter().copied().map(Charge::new).collect();
        skipped_index.inspect(|index| others[*index].permits = 0);
        ready(reserve_charges(&mut others, max_wait).map(|()| collect_grants(others)))
    };
    let grants = acquire_jointly(&limits, reserve_others).await?;
    charges.iter_mut().zip(grants).for_each(|(charge, grant)| charge.grant = grant);
    Ok(())
}

pub fn collect_grants<L: ?Sized>(charges: Vec<Charge<L>>) -> Vec<Grant> {
    charges.into_iter().map(|charge| charge.grant).collect()
}

/// Moves each limiter's permits to its first charge.
#[inline(always)]
fn merge_charges<L: SyncRateLimiter + ?Sized>(charges: &mut [Charge<L>]) {
    let mut first_indices = (charges.len() > MAX_PAIRWISE_COUNT).then(HashMap::new);
    for index in 0..charges.len() {
        let limit = get_limit(charges[index].limiter);
        let is_same = |other: &Charge<L>| {
            let other = get_limit(other.limiter);
            other.get_state_id() == limit.get_state_id()
                && other.compute_key_id() == limit.compute_key_id()
        };
        let first_index = match &mut first_indices {
            None => charges[..index].iter().position(is_same).unwrap_or(index),
            Some(indices) => {
                *indices.entry((limit.get_state_id(), limit.compute_key_id())).or_insert(index)
            }
        };
        if first_index < index {
            let permits = std::mem::take(&mut charges[index].permits);
            charges[first_index].permits = charges[first_index].permits.saturating_add(permits);
            charges[index].merged = Some((first_index, permits));
        }
    }
}

/// Undoes [`merge_charges`] for the grants.
#[inline(always)]
fn split_grants<L: ?Sized>(charges: &mut [Charge<L>]) {
    for index in 0..charges.len() {
        if let Some((first_index, permits)) = charges[index].merged {
            charges[index].grant = charges[first_index].grant.split_off(permits);
        }
    }
}

#[inline(always)]
fn try_acquire_charges(
    charges: &mut [Charge<impl SyncRateLimiter + ?Sized>],
) -> Result<(), Denied> {
    merge_charges(charges);
    reserve_charges(charges, 0).map(|()| split_grants(charges)).map_err(|(_, denied)| denied)
}

async fn acquire_charges<L: RateLimiter + ?Sized>(
    charges: &mut [Charge<'_, L>],
) -> Result<(), Denied> {
    poll_fn(poll_budget).await;
    merge_charges(charges);
    let can_bypass = |other: &Charge<L>| can_bypass_queue(get_limit(other.limiter), other.permits);
    if !charges.iter().all(can_bypass) || reserve_charges(charges, 0).is_err() {
        Box::pin(wait_for_charges(charges, |_| NEVER)).await.map_err(|(_, denied)| denied)?;
    }
    split_grants(charges);
    Ok(())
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
    let mut charges = requests.map(|(limiter, permits)| Charge::new((get_limit(limiter), permits)));
    try_acquire_charges(&mut charges).map(|()| charges.map(|charge| charge.grant))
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
    let mut charges = requests.map(Charge::new);
    acquire_charges(&mut charges).await.map(|()| charges.map(|charge| charge.grant))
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
    let mut charges: Vec<_> =
        requests.iter().map(|(limiter, n)| Charge::new((limiter, *n))).collect();
    try_acquire_charges(&mut charges).map(|()| collect_grants(charges))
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
        let mut charges: Vec<_> =
            requests.iter().map(|(limiter, n)| Charge::new((limiter, *n))).collect();
        acquire_charges(&mut charges).await.map(|()| collect_grants(charges))
    }
}
