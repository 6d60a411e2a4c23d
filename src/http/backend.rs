//! A rule's state, which outlives reloads: a keyed limit for each of its rates.

use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};

use super::fields::HeaderTemplate;
use super::telemetry::RuleTelemetry;
use super::timer::RuleClock;
use crate::algorithm::{
    PolicyParameters, QuotaStatus, gcra::Gcra, sliding_log::SlidingLog, warm_up::WarmUp,
};
use crate::keyed::{KeyHandle, KeyHasher, KeyedLimiter};
use crate::limiter::limit::Limit;
use crate::outcome::Denied;
#[cfg(feature = "redis")]
use crate::redis::{
    Server,
    backend::{RedisBackend, RemoteKey, RemotePolicy},
    keys::KeyNaming,
    operations::replace_default_policy,
};

pub(super) const MAX_RATE_COUNT: usize = 4;

/// One rate of a rule, or of a key's own plan.
pub(super) struct PlanMember {
    pub parameters: PolicyParameters,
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

type Keyed<A> = KeyedLimiter<u128, A, RuleClock>;
type Handle<'a, A> = KeyHandle<'a, u128, u128, A, RuleClock>;

/// Out of line, so that the path of a bucket under its rule's own policy stays short.
#[inline(never)]
fn try_acquire_entry<A: crate::Policy>(
    limiter: &Keyed<A>,
    policy: Option<&A>,
    key: &u128,
    permits: u64,
    needs_status: bool,
) -> Result<Option<QuotaStatus>, Denied> {
    let handle = limiter.select_key(key);
    policy
        .map_or(handle, |policy| handle.with_policy(*policy))
        .try_acquire_with_status(permits, needs_status)
}

/// Declares the items that have one variant or field for each algorithm.
macro_rules! declare_algorithms {
    ($($field:ident: $algorithm:ident),+) => {
        /// The limits for one position in a rule's list of rates. Plans may differ in algorithm.
        #[derive(Default)]
        struct MemberLimiters {
            $($field: OnceLock<Box<Keyed<$algorithm>>>,)+
            /// For buckets, and for windows.
            #[cfg(feature = "redis")]
            remote: [OnceLock<Arc<RedisBackend>>; 2],
        }

        pub(super) enum MemberHandle<'a> {
            $($algorithm(Handle<'a, $algorithm>),)+
        }

        impl MemberHandle<'_> {
            #[inline]
            pub fn as_backend(&self) -> &dyn Limit {
 match self { $(Self::$algorithm(handle) => handle,)+ } }
 pub fn as_limiter(&self) -> &dyn crate::RateLimiter {
                match self {
                    $(Self::$algorithm(handle) => handle,)+
                }
            }
        }

        impl RuleState {
            /// `is_default` is whether `parameters` are the rule's own, which need not be supplied.
            #[inline(always)]
            pub fn select_local<'a>(&'a self, index: usize, parameters: &PolicyParameters, is_default: bool, key: &'a u128) -> MemberHandle<'a> {
                match parameters {
                    $(PolicyParameters::$algorithm(policy) => {
                        let handle = self.members[index].$field.get_or_init(|| self.create_limiter(*policy)).select_key(key);
                        MemberHandle::$algorithm(if is_default { handle } else { handle.with_policy(*policy) })
                    })+
                }
            }

            /// Decides at once under a plan's only member. Returns the status that the grant left, if
            /// `needs_status` is set.
            #[inline(always)]
            pub fn try_acquire_local(&self, parameters: &PolicyParameters, is_default: bool, key: &u128, permits: u64, needs_status: bool) -> Result<Option<QuotaStatus>, Denied> {
                match parameters {
                    $(PolicyParameters::$algorithm(policy) => {
                        let limiter = self.members[0].$field.get_or_init(|| self.create_limiter(*policy));
                        if is_default && crate::algorithm::Algorithm::as_gcra(policy).is_some() {
                            limiter.select_key(key).try_acquire_with_status(permits, needs_status)
                        } else {
                            try_acquire_entry(limiter, (!is_default).then_some(policy), key, permits, needs_status)
                        }
                    })+
                }
            }

            /// Applies a rule's settings, which a reload may have changed.
            pub fn apply_settings(&self, plan: &Plan, max_keys: Option<usize>) {
                *crate::sync::lock_mutex(&self.max_keys) = max_keys;
                #[cfg(feature = "redis")]
                self.replace_remote_defaults(plan);
                for (member, limiters) in plan.iter().zip(&self.members).filter(|_| !self.is_remote()) {
                    match member.parameters {
                        $(PolicyParameters::$algorithm(policy) => limiters.$field.get_or_init(|| self.create_limiter(policy)).set_policy(policy),)+
                    }
                }
                for limiters in &self.members {
                    $(limiters.$field.get().into_iter().for_each(|limiter| limiter.set_max_keys(max_keys));)+
                }
            }

            /// The key's status under each rate that it has not recovered from, whatever its plan.
            pub fn collect_local_quotas(&self, key: &u128) -> Vec<QuotaStatus> {
                let mut statuses = Vec::new();
                for limiters in &self.members {
                    $(statuses.extend(limiters.$field.get().map(|limiter| limiter.select_key(key).get_quota()));)+
                }
                statuses.retain(|status| status.reset_at > status.now);
                statuses
            }

            pub fn reset_local_key(&self, key: &u128) {
                for limiters in &self.members {
                    $(limiters.$field.get().into_iter().for_each(|limiter| limiter.reset(key));)+
                }
            }

            /// Frees the memory of a rule that has been removed.
            pub fn clear_keys(&self) {
                for limiters in &self.members {
                    $(limiters.$field.get().into_iter().for_each(|limiter| limiter.clear_keys());)+
                }
            }

            /// The entries in the rule's tables, and their overflow count.
            #[cfg(feature = "metrics")]
            pub fn measure_tables(&self) -> (usize, u64) {
                let mut totals = (0, 0);
                for limiters in &self.members {
                    $(if let Some(limiter) = limiters.$field.get() {
                        totals = (totals.0 + limiter.len(), totals.1 + limiter.overflow_count());
                    })+
                }
                totals
            }
        }
    };
}

declare_algorithms!(gcra: Gcra, sliding_log: SlidingLog, warm_up: WarmUp);

pub(super) struct RuleState {
    members: [MemberLimiters; MAX_RATE_COUNT],
    pub telemetry: RuleTelemetry,
    pub is_global: bool,
    clock: RuleClock,
    max_keys: std::sync::Mutex<Option<usize>>,
    /// Randomly keyed, so nobody can aim a digest at an address or at another digest.
    digest_hashers: [KeyHasher; 2],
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
            digest_hashers: Default::default(),
            #[cfg(feature = "redis")]
            redis: None,
        }
    }

    #[cold]
    fn create_limiter<A: crate::Policy>(&self, policy: A) -> Box<Keyed<A>> {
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
        let [high, low] = self.digest_hashers.each_ref().map(|hasher| hasher.hash_one(text));
        #[cfg(feature = "redis")]
        let format_remote = || format!("key-{}", crate::redis::keys::compute_digest(text));
        #[cfg(not(feature = "redis"))]
        let format_remote = String::new;
        self.create_key(u128::from(high) << 64 | u128::from(low), format_remote)
    }

    /// The limit for the rate at `index` in a plan, if the rule is shared.
    #[cfg(feature = "redis")]
    fn open_backend(&self, index: usize, policy: &Arc<RemotePolicy>) -> Option<&Arc<RedisBackend>> {
        let (server, naming) = self.redis.as_ref()?;
        let is_window = matches!(policy.members[0].parameters, PolicyParameters::SlidingLog(_));
        Some(self.members[index].remote[usize::from(is_window)].get_or_init(|| {
            let later_naming = KeyNaming {
                suffix: format!("{}r{index}", naming.suffix),
                legacy_name: None,
                ..naming.clone()
            };
            let max_keys = *crate::sync::lock_mutex(&self.max_keys);
            RedisBackend::new(
                server.clone(),
                if index == 0 { naming } else { &later_naming },
                Arc::clone(policy),
                max_keys,
            )
        }))
    }

    /// Makes the rule's own rates the defaults, for queued and unsettled requests too.
    #[cfg(feature = "redis")]
    fn replace_remote_defaults(&self, plan: &Plan) {
        for (index, policy) in plan.iter().filter_map(|member| member.remote.as_ref()).enumerate() {
            if let Some(backend) = self.open_backend(index, policy) {
                replace_default_policy(backend, Arc::clone(policy));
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
        let bucket = crate::TokenBucket::new(rate);
        let policies = [
            RemotePolicy::new(*crate::store::generation::SinglePolicy::get_algorithm(&bucket)),
            RemotePolicy::new(SlidingLog { rate }),
        ];
        let backends = (0..MAX_RATE_COUNT).flat_map(|index| {
            policies.iter().flatten().filter_map(move |policy| self.open_backend(index, policy))
        });
        backends.filter_map(|backend| select_remote_key(backend, key)).collect()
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
