//! Several limiters, each with its own cost.

use std::convert::Infallible;
use std::future::{poll_fn, ready};

use super::backend::{Backend, RateLimiter, SyncRateLimiter, TimedBackend};
use crate::algorithm::Request;
use crate::outcome::{Denied, Grant, NEVER};
use crate::store::multi::{JointDecision, Participants, Probe, reserve_all};
use crate::wait::joint::{JointLimit, JointResult, acquire_jointly};
use crate::wait::waiter::poll_budget;

/// One limiter's part of a request. With no permits, it takes no part.
pub struct Charge<'a> {
    backend: &'a dyn Backend,
    permits: u64,
    /// The probe's reading of the limiter's clock.
    now: u64,
    pub grant: Grant,
}

impl<'a> Charge<'a> {
    #[inline(always)]
    pub fn new(backend: &'a dyn Backend, permits: u64) -> Self {
        Self { backend, permits, now: 0, grant: Grant::EMPTY }
    }
}

impl Participants for &mut [Charge<'_>] {
    type Error = Infallible;

    #[inline(always)]
    fn get_count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn probe_request(&mut self, index: usize) -> Probe {
        let charge = &mut self[index];
        if charge.permits == 0 {
            return Probe::READY;
        }
        if let Some(now) = charge.backend.probe_now(charge.permits) {
            charge.now = now;
            return Probe::READY;
        }
        let ready_time;
        (charge.now, ready_time) = charge.backend.get_ready_time(0, charge.permits);
        Probe::new(ready_time, charge.now)
    }

    #[inline(always)]
    fn commit_request(
        &mut self,
        index: usize,
        wait: u64,
    ) -> Result<Result<(), Denied>, Infallible> {
        let Charge { backend, permits, now, grant } = &mut self[index];
        if *permits == 0 {
            return Ok(Ok(()));
        }
        if wait == 0 {
            return Ok(backend.reserve_at(*permits, *now).map(|granted| *grant = granted));
        }
        let request = Request {
            not_before: now.saturating_add(wait),
            as_of: Some(*now),
            ..Request::new(*permits, wait)
        };
        Ok(backend.reserve_request(request).map(|granted| *grant = granted))
    }

    #[inline(always)]
    fn roll_back_request(&mut self, index: usize) {
        let grant = std::mem::replace(&mut self[index].grant, Grant::EMPTY);
        if grant.get_permits() > 0 {
            self[index].backend.roll_back_grant(&grant);
        }
    }
}

/// Charges all of `charges` or none. No limiter may appear twice.
#[inline(always)]
pub fn reserve_charges(mut charges: &mut [Charge<'_>], max_wait: u64) -> JointDecision {
    let Ok(decision) = reserve_all(&mut charges, max_wait);
    if decision.is_err() {
        charges.iter().for_each(|charge| charge.backend.record_refusal(charge.permits));
    }
    decision
}

/// Waits for all of `limits`, which are those of `backends`.
pub async fn wait_for_charges(
    backends: &[&dyn TimedBackend],
    limits: &[JointLimit<'_>],
) -> JointResult {
    acquire_jointly(limits, |skipped_index, max_wait| {
        let get_permits =
            |index: usize| if skipped_index == Some(index) { 0 } else { limits[index].permits };
        let mut charges: Vec<_> = backends
            .iter()
            .enumerate()
            .map(|(index, backend)| Charge::new(*backend, get_permits(index)))
            .collect();
        ready(
            reserve_charges(&mut charges, max_wait)
                .map(|_| charges.into_iter().map(|charge| charge.grant).collect()),
        )
    })
    .await
}

/// A request in which each limiter's permits are summed at its first appearance.
struct MergedRequest<const N: usize> {
    permits: [u64; N],
    /// For each entry, the index of its limiter's first appearance.
    first_indices: [usize; N],
}

impl<const N: usize> MergedRequest<N> {
    #[inline(always)]
    fn new(entries: &[(&dyn Backend, u64); N]) -> Self {
        let identities = entries.map(|(backend, _)| backend.get_identity(false));
        let mut merged = Self { permits: [0; N], first_indices: [0; N] };
        for (index, (backend, permits)) in entries.iter().enumerate() {
            let is_same = |other: &usize| {
                identities[*other] == identities[index]
                    && entries[*other].0.get_identity(true) == backend.get_identity(true)
            };
            let first_index = (0..index).find(is_same).unwrap_or(index);
            merged.first_indices[index] = first_index;
            merged.permits[first_index] = merged.permits[first_index].saturating_add(*permits);
        }
        merged
    }

    #[inline(always)]
    fn split_grants<'a>(
        &self,
        permits: [u64; N],
        get_grant: impl Fn(usize) -> &'a Grant,
    ) -> [Grant; N] {
        std::array::from_fn(|index| {
            get_grant(self.first_indices[index]).split_permits(permits[index])
        })
    }

    #[inline(always)]
    fn try_reserve(&self, entries: &[(&dyn Backend, u64); N]) -> Result<[Grant; N], Denied> {
        let mut charges: [_; N] =
            std::array::from_fn(|index| Charge::new(entries[index].0, self.permits[index]));
        reserve_charges(&mut charges, 0).map_err(|(_, denied)| denied)?;
        Ok(self.split_grants(entries.map(|(_, permits)| permits), |index| &charges[index].grant))
    }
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
    let entries = requests.map(|(limiter, permits)| (limiter.as_backend(), permits));
    MergedRequest::new(&entries).try_reserve(&entries)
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
    let backends = requests.map(|(limiter, _)| limiter.as_timed_backend());
    let merged = {
        let entries = requests.map(|(limiter, permits)| (limiter.as_backend(), permits));
        let merged = MergedRequest::new(&entries);
        if entries.iter().all(|(backend, permits)| *permits == 0 || !backend.has_waiters())
            && let Ok(grants) = merged.try_reserve(&entries)
        {
            return Ok(grants);
        }
        merged
    };
    let limits: [_; N] = std::array::from_fn(|index| JointLimit {
        store: backends[index],
        permits: merged.permits[index],
        timeout: NEVER,
    });
    let grants =
        Box::pin(wait_for_charges(&backends, &limits)).await.map_err(|(_, denied)| denied)?;
    Ok(merged.split_grants(requests.map(|(_, permits)| permits), |index| &grants[index]))
}
