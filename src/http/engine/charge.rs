//! What one rate of one rule asks of one request, and the limit that it is charged to.

use std::borrow::Cow;
use std::convert::Infallible;
use std::sync::Arc;

use super::rule::{CompiledRule, Plan, PlanMember};
use crate::algorithm::{Decision, QuotaStatus, Request};
use crate::http::state::client_key::ClientKey;
use crate::http::state::rates::{LocalStore, Table};
use crate::http::state::timer::RuleClock;
use crate::limiter::erased::{RateLimiter, get_limit};
use crate::limiter::limit::{Limit, pause_grants};
use crate::outcome::{Denied, Grant, NEVER};
use crate::store::multi::{Commitments, Participants, Probe, reserve_all};
use crate::wait::BoxFuture;
use crate::{AnyPolicy, KeyHandle, Limiter};

pub struct Charge<'a> {
    pub rule: Cow<'a, Arc<CompiledRule>>,
    pub member: Cow<'a, Arc<PlanMember>>,
    pub key: ClientKey,
    pub permits: u64,
    /// Whether it is the first of its rule, and so counts the request.
    pub is_first: bool,
    /// As [`Probe::now`].
    pub probed_at: u64,
    pub grant: Grant,
}

/// The limit of one key under one rate.
pub enum RuleStore<'a> {
    Global(&'a Limiter<AnyPolicy, RuleClock>),
    Keyed(KeyHandle<'a, u128, u128, AnyPolicy, RuleClock>),
    #[cfg(feature = "redis")]
    Remote(crate::redis::backend::RemoteKey),
}

/// The index of the charge with the least left, and its status.
pub type Tightest = Option<(usize, QuotaStatus)>;

/// A refusal has the index of the charge whose wait is longest.
pub type ChargesDecision = Result<Tightest, (usize, Denied)>;

#[inline(always)]
pub fn keep_tightest(tightest: &mut Tightest, index: usize, status: QuotaStatus) {
    let is_tighter = |(other_index, other): (usize, QuotaStatus)| {
        status.is_tighter_than(&other) || index < other_index && !other.is_tighter_than(&status)
    };
    if tightest.is_none_or(is_tighter) {
        *tightest = Some((index, status));
    }
}

/// A charge of no permits for each of the plan's rates.
pub fn list_charges<'a>(
    rule: &'a Arc<CompiledRule>,
    plan: &'a Plan,
    key: &ClientKey,
) -> Vec<Charge<'a>> {
    plan.get_members()
        .iter()
        .map(|member| Charge::new(rule, Cow::Borrowed(member), key.clone(), 0))
        .collect()
}

impl RuleStore<'_> {
    pub fn as_limiter(&self) -> &dyn RateLimiter {
        match self {
            Self::Global(limiter) => *limiter,
            Self::Keyed(handle) => handle,
            #[cfg(feature = "redis")]
            Self::Remote(key) => key,
        }
    }

    pub fn as_limit(&self) -> &dyn Limit {
        get_limit(self.as_limiter())
    }

    /// Settles at once in process. On Redis it returns a future, which need not be polled.
    pub fn settle_grant(
        &self,
        grant: &Grant,
        actual_permits: u64,
    ) -> Option<BoxFuture<'static, ()>> {
        #[cfg(feature = "redis")]
        if let Self::Remote(key) = self {
            return Some(Box::pin(key.settle_grant(grant, actual_permits)));
        }
        crate::limiter::limit::settle_grant(self.as_limit(), grant, actual_permits);
        None
    }

    /// Pauses the key. Unless `extends_block` is set, one that is paused already stays as it is. On Redis it
    /// returns whether the server confirms it, as a future that need not be polled.
    pub fn block_key(
        &self,
        duration: u64,
        extends_block: bool,
    ) -> Option<BoxFuture<'static, bool>> {
        let limit = self.as_limit();
        if !extends_block && limit.get_pause_end() > limit.read_time() {
            return None;
        }
        #[cfg(feature = "redis")]
        if let Self::Remote(key) = self {
            return Some(Box::pin(key.block_key(duration, extends_block)));
        }
        pause_grants(limit, duration);
        None
    }
}

impl<'a> Charge<'a> {
    #[inline(always)]
    pub fn new(
        rule: &'a Arc<CompiledRule>,
        member: Cow<'a, Arc<PlanMember>>,
        key: ClientKey,
        permits: u64,
    ) -> Self {
        Self {
            rule: Cow::Borrowed(rule),
            member,
            key,
            permits,
            is_first: true,
            probed_at: NEVER,
            grant: Grant::EMPTY,
        }
    }

    /// Takes the grant.
    pub fn take_owned(&mut self) -> Charge<'static> {
        Charge {
            rule: Cow::Owned(Arc::clone(&self.rule)),
            member: Cow::Owned(Arc::clone(&self.member)),
            key: self.key.clone(),
            grant: std::mem::replace(&mut self.grant, Grant::EMPTY),
            ..*self
        }
    }

    #[inline(always)]
    fn open_local_store(&self) -> &LocalStore {
        self.rule.state.open_store(&self.member.state, &self.member.policy)
    }

    /// Without `supplies_policy`, a key in process keeps the plan that it has.
    pub fn select_store(&self, supplies_policy: bool) -> RuleStore<'_> {
        let PlanMember { policy, is_own, .. } = &**self.member;
        #[cfg(feature = "redis")]
        if let Some((remote, policy)) =
            self.rule.state.redis.as_ref().zip(self.member.remote.as_ref())
        {
            return RuleStore::Remote(remote.select_key(
                &self.member.state,
                policy,
                *is_own,
                &self.key,
            ));
        }
        match self.open_local_store() {
            LocalStore::Global(limiter) => RuleStore::Global(limiter),
            LocalStore::Keyed(table) => {
                let handle = table.select_key(&self.key.local);
                RuleStore::Keyed(if supplies_policy && !is_own {
                    handle.with_policy(*policy)
                } else {
                    handle
                })
            }
        }
    }

    #[inline]
    pub fn has_waiters(&self) -> bool {
        self.rule.source.max_wait > 0 && self.select_store(true).as_limit().has_waiters()
    }

    /// Also returns the status that the grant left, if `needs_status` is set.
    #[inline(always)]
    fn try_acquire_local(&self, needs_status: bool) -> Decision<(Grant, Option<QuotaStatus>)> {
        let as_of = Some(self.probed_at).filter(|time| *time != NEVER);
        match self.open_local_store() {
            LocalStore::Global(limiter) => Ok((
                limiter.try_acquire_now(self.permits, as_of)?,
                needs_status.then(|| limiter.get_quota()),
            )),
            LocalStore::Keyed(table) if self.member.is_own => table
                .select_key(&{ self.key.local })
                .try_acquire_with_status(self.permits, as_of, needs_status),
            LocalStore::Keyed(table) => try_acquire_under_plan(
                (table, self.key.local),
                &self.member.policy,
                self.permits,
                as_of,
                needs_status,
            ),
        }
    }

    #[inline(never)]
    fn probe_local(&self, max_wait: u64) -> Probe {
        match self.open_local_store() {
            LocalStore::Global(limiter) => limiter.probe_request(self.permits, max_wait),
            LocalStore::Keyed(_) => {
                self.select_store(true).as_limit().probe_request(self.permits, max_wait)
            }
        }
    }
}

/// Out of line, so that a rule's own policy needs no handle in memory.
#[inline(never)]
fn try_acquire_under_plan(
    (table, key): (&Table, u128),
    policy: &AnyPolicy,
    permits: u64,
    as_of: Option<u64>,
    needs_status: bool,
) -> Decision<(Grant, Option<QuotaStatus>)> {
    table.select_key(&key).with_policy(*policy).try_acquire_with_status(
        permits,
        as_of,
        needs_status,
    )
}

/// Charges in process. The *leading* charge is committed first, and a refusal writes nothing. So it needs
/// no probe, which would look its key up once more.
struct LocalRequest<'a, 'b> {
    charges: &'a mut [Charge<'b>],
    leading_index: usize,
    leading_wait: Option<u64>,
    max_wait: u64,
    needs_status: bool,
    tightest: Tightest,
    blocking_index: usize,
}

impl LocalRequest<'_, '_> {
    /// The index of the charge that is committed at this position.
    #[inline(always)]
    fn find_index(&self, position: usize) -> usize {
        if position == 0 {
            self.leading_index
        } else {
            position - usize::from(position <= self.leading_index)
        }
    }

    #[inline(always)]
    fn probe_charge(&mut self, position: usize, joint: &mut Probe) {
        let index = self.find_index(position);
        let charge = &mut self.charges[index];
        if charge.permits > 0 {
            let probe = charge.probe_local(self.max_wait);
            charge.probed_at = probe.now;
            joint.is_admitted &= probe.is_admitted;
            if probe.wait > joint.wait || probe.wait == joint.wait && index < self.blocking_index {
                (self.blocking_index, joint.wait) = (index, probe.wait);
            }
        }
    }
}

impl Participants for LocalRequest<'_, '_> {
    #[inline(always)]
    fn probe_request(&mut self) -> Result<Probe, Infallible> {
        let mut joint = Probe::ready(NEVER);
        let leading_wait = self.leading_wait.take();
        if let Some(wait) = leading_wait {
            (self.blocking_index, joint.wait, joint.is_admitted) =
                (self.leading_index, wait, false);
        }
        for position in 1..self.charges.len() {
            self.probe_charge(position, &mut joint);
        }
        // The leading charge's wait matters once any must wait, unless its refusal has shown it.
        if leading_wait.is_none() && (joint.wait, self.max_wait) != (0, 0) {
            self.probe_charge(0, &mut joint);
        }
        self.tightest = None;
        Ok(joint)
    }
}

impl Commitments for LocalRequest<'_, '_> {
    type Error = Infallible;

    #[inline(always)]
    fn commit_request(&mut self, position: usize, wait: u64) -> Result<Decision<()>, Infallible> {
        let index = self.find_index(position);
        let charge = &mut self.charges[index];
        self.blocking_index = index;
        let decision = match wait {
            0 => charge.try_acquire_local(self.needs_status),
            _ => crate::sync::run_cold(|| {
                let store = charge.select_store(true);
                let now = Some(charge.probed_at).filter(|time| *time != NEVER);
                let now = now.unwrap_or_else(|| store.as_limit().read_time());
                Ok((
                    store
                        .as_limit()
                        .try_reserve(Request::new(charge.permits, 0).delay_by(now, wait))?,
                    None,
                ))
            }),
        };
        Ok(match decision {
            Ok((grant, status)) => {
                charge.grant = grant;
                status
                    .into_iter()
                    .for_each(|status| keep_tightest(&mut self.tightest, index, status));
                Ok(())
            }
            Err(denied) => {
                self.leading_wait = (position == 0 && self.max_wait == 0).then_some(denied.wait);
                Err(denied)
            }
        })
    }

    #[inline(always)]
    fn roll_back_request(&mut self, position: usize) {
        let charge = &self.charges[self.find_index(position)];
        let refund =
            crate::store::Adjustment::refund_whole(&charge.grant, crate::store::LockMode::Bounded);
        charge.select_store(true).as_limit().adjust_limit(refund);
    }
}

/// Charges all or none in process, with permits that fall due within `max_wait`.
#[inline(always)]
pub fn reserve_locally(
    charges: &mut [Charge<'_>],
    max_wait: u64,
    needs_status: bool,
) -> ChargesDecision {
    let count = charges.len();
    // A global limit has no key to look up.
    let leading_index = if count > 1 {
        charges.iter().position(|charge| !charge.rule.state.is_global).unwrap_or(0)
    } else {
        0
    };
    let mut request = LocalRequest {
        charges,
        leading_index,
        leading_wait: None,
        max_wait,
        needs_status,
        tightest: None,
        blocking_index: 0,
    };
    let Ok(decision) = reserve_all(&mut request, count, max_wait);
    decision.map(|()| request.tightest).map_err(|denied| (request.blocking_index, denied))
}
