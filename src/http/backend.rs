//! A rule's state, which outlives reloads: a keyed limit for each of its rates.

use std::sync::{Arc, OnceLock};

use super::fields::HeaderTemplate;
use super::telemetry::RuleTelemetry;
use super::timer::RuleClock;
use crate::algorithm::QuotaStatus;
use crate::keyed::{KeyHandle, KeyedLimiter};
use crate::limiter::limit::Limit;
use crate::outcome::Denied;
use crate::policy::AnyPolicy;
#[cfg(feature = "redis")]
use crate::redis::{
    Server,
    backend::{RedisBackend, RemoteKey},
    keys::{KIND_LETTERS, KeyNaming, get_kind_index},
    policy::RemotePolicy,
};

pub(super) const MAX_RATE_COUNT: usize = 4;

/// One rate of a rule, or of a key's own plan.
pub(super) struct PlanMember {
    pub policy: AnyPolicy,
    pub template: Arc<HeaderTemplate>,
    #[cfg(feature = "redis")]
    pub remote: Option<Arc<RemotePolicy>>,
}

/// The rates that apply to a key. With none, it is unlimited.
pub(super) type Plan = Arc<[PlanMember]>;

/// What a request is counted against.
#[derive(Clone)]
pub(super) struct ClientKey {
    /// 0 for everybody, an address, or a digest. Text may be a secret, and of any length.
    pub local: u128,
    /// Its name in Redis, if the rule is shared.
    #[cfg(feature = "redis")]
    pub remote: Option<Box<str>>,
}

/// A digest that is the same in every process, and so is part of a snapshot's format. Its first
/// byte is that of a multicast address, so it is no client's address.
#[inline]
pub(super) fn compute_text_key(text: &[u8]) -> u128 {
    siphasher::sip128::SipHasher13::new().hash(text).as_u128() | 0xFF << 120
}

type Keyed = KeyedLimiter<u128, AnyPolicy, RuleClock>;
pub(super) type MemberHandle<'a> = KeyHandle<'a, u128, u128, AnyPolicy, RuleClock>;

/// The limits for one position in a rule's list of rates.
#[derive(Default)]
struct MemberLimiters {
    local: OnceLock<Box<Keyed>>,
    /// For each kind of state.
    #[cfg(feature = "redis")]
    remote: [OnceLock<Arc<RedisBackend>>; KIND_LETTERS.len()],
}

pub(super) struct RuleState {
    members: [MemberLimiters; MAX_RATE_COUNT],
    pub telemetry: RuleTelemetry,
    pub is_global: bool,
    clock: RuleClock,
    max_keys: std::sync::Mutex<Option<usize>>,
    #[cfg(feature = "redis")]
    pub redis: Option<(Server, KeyNaming)>,
}

impl RuleState {
    pub fn new(clock: RuleClock, is_global: bool) -> Self {
        Self {
            members: Default::default(),
            telemetry: RuleTelemetry::default(),
            is_global,
            clock,
            max_keys: Default::default(),
            #[cfg(feature = "redis")]
            redis: None,
        }
    }

    /// `is_default` is whether `policy` is the rule's own, which need not be supplied.
    #[inline(always)]
    pub fn select_local<'a>(
        &'a self,
        index: usize,
        policy: &AnyPolicy,
        is_default: bool,
        key: &'a u128,
    ) -> MemberHandle<'a> {
        let handle = self.open_limiter(index, policy).select_key(key);
        if is_default { handle } else { handle.with_policy(*policy) }
    }

    /// Decides at once under a plan's only member. Returns the status that the grant left, if
    /// `needs_status` is set.
    #[inline(always)]
    pub fn try_acquire_local(
        &self,
        policy: &AnyPolicy,
        is_default: bool,
        key: &u128,
        permits: u64,
        needs_status: bool,
    ) -> Result<Option<QuotaStatus>, Denied> {
        match is_default {
            true => self
                .select_local(0, policy, true, key)
                .try_acquire_with_status(permits, needs_status),
            false => self.try_acquire_under_plan(policy, key, permits, needs_status),
        }
    }

    /// Out of line, so that a rule's own policy needs no handle in memory.
    #[inline(never)]
    fn try_acquire_under_plan(
        &self,
        policy: &AnyPolicy,
        key: &u128,
        permits: u64,
        needs_status: bool,
    ) -> Result<Option<QuotaStatus>, Denied> {
        self.select_local(0, policy, false, key).try_acquire_with_status(permits, needs_status)
    }

    /// Applies a rule's settings, which a reload may have changed.
    pub fn apply_settings(&self, plan: &Plan, max_keys: Option<usize>) {
        *crate::sync::lock_mutex(&self.max_keys) = max_keys;
        #[cfg(feature = "redis")]
        self.replace_remote_defaults(plan);
        for (index, member) in plan.iter().enumerate().filter(|_| !self.is_remote()) {
            self.open_limiter(index, &member.policy).set_policy(member.policy);
        }
        self.iter_limiters().for_each(|limiter| limiter.set_max_keys(max_keys));
    }

    /// The key's status under each rate that it has not recovered from, whatever its plan.
    pub fn collect_local_quotas(&self, key: &u128) -> Vec<QuotaStatus> {
        let statuses = self.iter_limiters().map(|limiter| limiter.select_key(key).get_quota());
        statuses.filter(|status| status.reset_at > status.now).collect()
    }

    pub fn reset_local_key(&self, key: &u128) {
        self.iter_limiters().for_each(|limiter| limiter.reset(key));
    }

    /// Frees the memory of a rule that has been removed.
    pub fn clear_keys(&self) {
        self.iter_limiters().for_each(Keyed::clear_keys);
    }

    /// The entries in the rule's tables, and their overflow count.
    #[cfg(feature = "metrics")]
    pub fn measure_tables(&self) -> (usize, u64) {
        (
            self.iter_limiters().map(Keyed::len).sum(),
            self.iter_limiters().map(Keyed::overflow_count).sum(),
        )
    }

    fn iter_limiters(&self) -> impl Iterator<Item = &Keyed> {
        self.iter_indexed_limiters().map(|(_, limiter)| limiter)
    }

    /// With the index of each one's rate.
    pub fn iter_indexed_limiters(&self) -> impl Iterator<Item = (usize, &Keyed)> {
        self.members
            .iter()
            .enumerate()
            .filter_map(|(index, member)| Some((index, &**member.local.get()?)))
    }

    #[inline(always)]
    pub fn open_limiter(&self, index: usize, policy: &AnyPolicy) -> &Keyed {
        self.members[index].local.get_or_init(|| self.create_limiter(*policy))
    }

    #[cold]
    fn create_limiter(&self, policy: AnyPolicy) -> Box<Keyed> {
        let max_keys = *crate::sync::lock_mutex(&self.max_keys);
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

    /// The limit for the rate at `index` in a plan, if the rule is shared.
    #[cfg(feature = "redis")]
    fn open_backend(&self, index: usize, policy: &Arc<RemotePolicy>) -> Option<&Arc<RedisBackend>> {
        let (server, naming) = self.redis.as_ref()?;
        let kind_index = get_kind_index(&policy.members[0].policy);
        Some(self.members[index].remote[kind_index].get_or_init(|| {
            let later_naming = KeyNaming {
                suffix: format!("{}r{index}", naming.suffix),
                legacy_name: None,
                ..naming.clone()
            };
            let max_keys = *crate::sync::lock_mutex(&self.max_keys);
            let naming = if index == 0 { naming } else { &later_naming };
            let backend = RedisBackend::new(server.clone(), naming, Arc::clone(policy));
            backend.apply_settings(server, max_keys);
            backend
        }))
    }

    /// Makes the rule's own rates the defaults, for queued and unsettled requests too.
    #[cfg(feature = "redis")]
    fn replace_remote_defaults(&self, plan: &Plan) {
        for (index, policy) in plan.iter().filter_map(|member| member.remote.as_ref()).enumerate() {
            if let Some(backend) = self.open_backend(index, policy) {
                backend.replace_default_policy(Arc::clone(policy));
            }
        }
    }

    /// `None` unless the rule is shared. `is_default` is as for `select_local`.
    #[cfg(feature = "redis")]
    pub fn select_remote(
        &self,
        index: usize,
        member: &PlanMember,
        is_default: bool,
        key: &ClientKey,
    ) -> Option<RemoteKey> {
        let policy = member.remote.as_ref()?;
        let remote_key = select_remote_key(self.open_backend(index, policy)?, key)?;
        Some(RemoteKey { supplied_policy: (!is_default).then(|| Arc::clone(policy)), ..remote_key })
    }

    /// The key under every rate and algorithm, since any replica may have given it any plan.
    #[cfg(feature = "redis")]
    pub fn collect_remote_keys(&self, key: &ClientKey) -> Vec<RemoteKey> {
        let rate = crate::Rate::per_second(1);
        let policies = [
            RemotePolicy::new(crate::TokenBucket::new(rate)),
            RemotePolicy::new(crate::SlidingWindow::new(rate)),
            RemotePolicy::new(crate::FixedWindow::new(rate)),
        ];
        let backends = (0..MAX_RATE_COUNT).flat_map(|index| {
            policies.iter().flatten().filter_map(move |policy| self.open_backend(index, policy))
        });
        backends.filter_map(|backend| select_remote_key(backend, key)).collect()
    }

    #[cfg(feature = "redis")]
    pub fn collect_backends(&self) -> Vec<Arc<RedisBackend>> {
        self.members
            .iter()
            .flat_map(|member| &member.remote)
            .filter_map(OnceLock::get)
            .cloned()
            .collect()
    }

    /// Decisions that the fallback has made for the rule.
    #[cfg(all(feature = "redis", feature = "metrics"))]
    pub fn count_fallback_decisions(&self) -> u64 {
        let backends = self.members[0].remote.iter().filter_map(OnceLock::get);
        backends
            .map(|backend| backend.fallback_count.load(std::sync::atomic::Ordering::Relaxed))
            .sum()
    }
}

#[cfg(feature = "redis")]
fn select_remote_key(backend: &Arc<RedisBackend>, key: &ClientKey) -> Option<RemoteKey> {
    let base = backend.create_base_key(key.remote.as_ref()?.as_bytes())[..].into();
    Some(RemoteKey { backend: Arc::clone(backend), supplied_policy: None, base })
}
