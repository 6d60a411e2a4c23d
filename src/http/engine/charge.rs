//! What one rate of one rule asks of one request, and the limit that it is charged to.

use std::sync::Arc;

use super::rule::{CompiledRule, PlanMember};
use crate::algorithm::QuotaStatus;
use crate::http::state::client_key::ClientKey;
use crate::http::state::rates::LocalStore;
use crate::http::state::timer::RuleClock;
use crate::limiter::erased::{RateLimiter, get_limit};
use crate::limiter::limit::Limit;
use crate::outcome::{Denied, Grant, NEVER};
use crate::wait::BoxFuture;
use crate::{AnyPolicy, KeyHandle, Limiter};

pub struct Charge<'a> {
    pub rule: &'a Arc<CompiledRule>,
    pub member: &'a Arc<PlanMember>,
    pub key: ClientKey,
    pub permits: u64,
    /// Whether it is the first of its rule, and so counts the request.
    pub is_first: bool,
    /// The `now` of its probe.
    pub probed_at: u64,
    pub grant: Grant,
}

/// A charge that waits, or is yet to be settled.
pub struct OwnedCharge {
    pub rule: Arc<CompiledRule>,
    member: Arc<PlanMember>,
    key: ClientKey,
    pub permits: u64,
    is_first: bool,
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

    pub fn is_paused(&self) -> bool {
        self.as_limit().get_pause_end() > self.as_limit().read_time()
    }
}

impl OwnedCharge {
    /// Without the grant.
    pub fn to_charge(&self) -> Charge<'_> {
        Charge {
            is_first: self.is_first,
            ..Charge::new(&self.rule, &self.member, self.key.clone(), self.permits)
        }
    }
}

pub fn borrow_charges(charges: &[OwnedCharge]) -> Vec<Charge<'_>> {
    charges.iter().map(OwnedCharge::to_charge).collect()
}

impl<'a> Charge<'a> {
    #[inline(always)]
    pub fn new(
        rule: &'a Arc<CompiledRule>,
        member: &'a Arc<PlanMember>,
        key: ClientKey,
        permits: u64,
    ) -> Self {
        Self { rule, member, key, permits, is_first: true, probed_at: NEVER, grant: Grant::EMPTY }
    }

    /// Takes the grant.
    pub fn take_owned(&mut self) -> OwnedCharge {
        OwnedCharge {
            rule: Arc::clone(self.rule),
            member: Arc::clone(self.member),
            key: self.key.clone(),
            grant: std::mem::replace(&mut self.grant, Grant::EMPTY),
            permits: self.permits,
            is_first: self.is_first,
        }
    }

    #[inline(always)]
    pub fn open_local_store(&self) -> &'a LocalStore {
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
}
