//! A rule's state, which outlives reloads: a keyed limit for each of its rates.

use std::sync::{Arc, Mutex};

use super::rates::{RateState, RuleRates};
use super::timer::RuleClock;
use crate::algorithm::QuotaStatus;
use crate::http::engine::telemetry::RuleTelemetry;
use crate::http::response::fields::HeaderTemplate;
use crate::keyed::{KeyHandle, KeyedLimiter};
use crate::limiter::limit::Limit;
use crate::outcome::Denied;
use crate::policy::AnyPolicy;
#[cfg(feature = "redis")]
use crate::redis::policy::RemotePolicy;
use crate::sync::lock_mutex;

pub(crate) const MAX_RATE_COUNT: usize = 4;

/// One rate of a rule, or of a key's own plan.
pub(crate) struct PlanMember {
    pub policy: AnyPolicy,
    pub state: Arc<RateState>,
    pub template: Arc<HeaderTemplate>,
    #[cfg(feature = "redis")]
    pub remote: Option<Arc<RemotePolicy>>,
}

/// The rates that apply to a key. With none, it is unlimited.
pub(crate) type Plan = Arc<[PlanMember]>;

/// What a request is counted against.
#[derive(Clone)]
pub(crate) struct ClientKey {
    /// 0 for everybody, an address, or a digest. Text may be a secret, and of any length.
    pub local: u128,
    /// Its name in Redis, if the rule is shared.
    #[cfg(feature = "redis")]
    pub remote: Option<Box<str>>,
}

/// A digest that is the same in every process, and so is part of a snapshot's format. Its first
/// byte is that of a multicast address, so it is no client's address.
#[inline]
pub(crate) fn compute_text_key(text: &[u8]) -> u128 {
    siphasher::sip128::SipHasher13::new().hash(text).as_u128() | 0xFF << 120
}

pub(crate) type Keyed = KeyedLimiter<u128, AnyPolicy, RuleClock>;
pub(crate) type MemberHandle<'a> = KeyHandle<'a, u128, u128, AnyPolicy, RuleClock>;

pub(crate) struct RuleState {
    pub telemetry: RuleTelemetry,
    pub is_global: bool,
    clock: RuleClock,
    max_keys: Mutex<Option<usize>>,
    #[cfg(feature = "redis")]
    pub redis: Option<super::remote::RemoteRule>,
}

impl RuleState {
    pub fn new(clock: RuleClock, is_global: bool) -> Self {
        Self {
            telemetry: RuleTelemetry::default(),
            is_global,
            clock,
            max_keys: Default::default(),
            #[cfg(feature = "redis")]
            redis: None,
        }
    }

    /// `is_default` is whether the member's policy is the rule's own, which need not be supplied.
    #[inline(always)]
    pub fn select_local<'a>(
        &self,
        member: &'a PlanMember,
        is_default: bool,
        key: &'a u128,
    ) -> MemberHandle<'a> {
        let handle = self.open_limiter(&member.state, &member.policy).select_key(key);
        if is_default { handle } else { handle.with_policy(member.policy) }
    }

    /// Decides at once under a plan's only member. Returns the status that the grant left, if
    /// `needs_status` is set.
    #[inline(always)]
    pub fn try_acquire_local(
        &self,
        member: &PlanMember,
        is_default: bool,
        key: &u128,
        permits: u64,
        needs_status: bool,
    ) -> Result<Option<QuotaStatus>, Denied> {
        match is_default {
            true => {
                self.select_local(member, true, key).try_acquire_with_status(permits, needs_status)
            }
            false => self.try_acquire_under_plan(member, key, permits, needs_status),
        }
    }

    /// Out of line, so that a rule's own policy needs no handle in memory.
    #[inline(never)]
    fn try_acquire_under_plan(
        &self,
        member: &PlanMember,
        key: &u128,
        permits: u64,
        needs_status: bool,
    ) -> Result<Option<QuotaStatus>, Denied> {
        self.select_local(member, false, key).try_acquire_with_status(permits, needs_status)
    }

    /// Applies a rule's settings, which a reload may have changed.
    pub fn apply_settings(&self, plan: &Plan, rates: &RuleRates, max_keys: Option<usize>) {
        *lock_mutex(&self.max_keys) = max_keys;
        for member in plan.iter() {
            self.open_limiter(&member.state, &member.policy).set_policy(member.policy);
        }
        rates.visit_tables(|table| table.set_max_keys(max_keys));
    }

    #[inline(always)]
    pub fn open_limiter<'a>(&self, state: &'a RateState, policy: &AnyPolicy) -> &'a Keyed {
        state.local.get_or_init(|| self.create_limiter(*policy))
    }

    #[cold]
    fn create_limiter(&self, policy: AnyPolicy) -> Box<Keyed> {
        let max_keys = *lock_mutex(&self.max_keys);
        let limiter =
            KeyedLimiter::with_clock(policy, self.clock.clone()).with_optional_max_keys(max_keys);
        if self.is_global {
            limiter.keep_single_key(0);
        }
        Box::new(limiter)
    }

    #[inline(always)]
    pub fn is_remote(&self) -> bool {
        #[cfg(feature = "redis")]
        return self.redis.is_some();
        #[cfg(not(feature = "redis"))]
        false
    }

    #[inline(always)]
    fn create_key(&self, local: u128, _format_remote: impl FnOnce() -> String) -> ClientKey {
        ClientKey {
            local,
            #[cfg(feature = "redis")]
            remote: self.is_remote().then(|| _format_remote().into()),
        }
    }

    #[inline(always)]
    pub fn create_global_key(&self) -> ClientKey {
        self.create_key(0, || "all".into())
    }

    #[inline(always)]
    pub fn create_address_key(&self, bits: u128) -> ClientKey {
        self.create_key(bits, || {
            format!("ip-{}", std::net::Ipv6Addr::from_bits(bits).to_canonical())
        })
    }

    #[inline]
    pub fn create_text_key(&self, text: &[u8]) -> ClientKey {
        #[cfg(feature = "redis")]
        let format_remote = || format!("key-{}", crate::redis::keys::compute_digest(text));
        #[cfg(not(feature = "redis"))]
        let format_remote = String::new;
        self.create_key(compute_text_key(text), format_remote)
    }
}

impl RuleRates {
    pub fn visit_tables(&self, visit: impl FnMut(&Keyed)) {
        let states = self.collect_states();
        states
            .iter()
            .filter_map(|(_, state)| state.local.get().map(|table| &**table))
            .for_each(visit);
    }

    /// The key's status under each rate that it has not recovered from, whatever its plan.
    pub fn collect_local_quotas(&self, key: &u128) -> Vec<QuotaStatus> {
        let mut statuses = Vec::new();
        self.visit_tables(|table| statuses.push(table.select_key(key).get_quota()));
        statuses.retain(|status| status.reset_at > status.now);
        statuses
    }
}
