//! One named limit on one server, whatever its policy's type.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;
use smallvec::SmallVec;

use super::cache::{CachedDenial, CachedState, StateCache};
use super::fallback::{FallbackCell, FallbackSeed, FallbackStore};
use super::keys::{KeyBytes, KeyNaming, append_text, create_key_prefix, create_member_key};
use super::script::{MAX_MICROS, MemberCall, MemberReply, Reply, ScriptKind, ScriptPolicy};
use super::server::{Fallback, Server};
use crate::KeyHasher;
use crate::algorithm::sliding_log::receipt::{pack_postponement, unpack_postponement};
use crate::algorithm::{Algorithm, Burst, Debt, QuotaStatus, ReadyTime};
use crate::clock::{Clock, DefaultClock};
use crate::error::Checked;
use crate::limiter::limit::Limit;
use crate::outcome::{Denied, Grant, NEVER, RECEIPT_BITS, unpack_member_receipt};
use crate::policy::{AnyPolicy, Policy, list_members};
use crate::rate::SECOND;
use crate::store::MAX_MEMBERS;
use crate::sync::lock_mutex;
use crate::wait::keyed::KeyQueues;

/// Every time on a server is later than this (2017), which tells its grants from others.
const MIN_SERVER_TIME: u64 = 1_500_000_000_000_000;

pub struct RemoteMember {
    pub policy: AnyPolicy,
    script: ScriptPolicy,
    /// What `remaining` is when the member is unused, and the largest request.
    limit: u64,
    max_permits: u64,
}

pub struct RemotePolicy {
    pub members: Vec<RemoteMember>,
}

impl RemotePolicy {
    pub fn new<P: Policy>(policy: P) -> Checked<Arc<Self>> {
        let create_member = |policy: AnyPolicy| {
            let (limit, max_permits) = match policy.0.as_gcra() {
                Some(gcra) => (gcra.compute_status(0, 0).limit, gcra.get_max_permits()),
                None => (policy.get_rate().count, policy.get_rate().count),
            };
            Ok(RemoteMember { policy, script: ScriptPolicy::new(&policy)?, limit, max_permits })
        };
        Ok(Arc::new(Self {
            members: list_members(policy).map(create_member).collect::<Checked<_>>()?,
        }))
    }

    fn list_policies(&self) -> SmallVec<[AnyPolicy; 1]> {
        self.members.iter().map(|member| member.policy).collect()
    }

    /// Whether the script can convert either policy's stored state to the other.
    pub fn has_same_kinds(&self, other: &Self) -> bool {
        let get_kind = |member: &RemoteMember| member.script.kind;
        self.members.iter().map(get_kind).eq(other.members.iter().map(get_kind))
    }

    fn get_receipt_bits(&self) -> u32 {
        RECEIPT_BITS / self.members.len() as u32
    }
}

pub struct RedisBackend {
    pub server: Server,
    pub default_policy: ArcSwap<RemotePolicy>,
    pub queues: KeyQueues<Vec<u8>>,
    /// Decisions that the fallback has made.
    pub fallback_count: AtomicU64,
    key_prefix: KeyBytes,
    legacy_prefix: Option<KeyBytes>,
    suffix: String,
    cache: StateCache,
    fallback: Arc<FallbackCell>,
    max_fallback_keys: Option<usize>,
    /// Ties a grant to this limiter and its key.
    hasher: KeyHasher,
    next_loss_report_at: AtomicU64,
}

impl RedisBackend {
    pub fn new(
        server: Server,
        naming: &KeyNaming,
        policy: Arc<RemotePolicy>,
        max_fallback_keys: Option<usize>,
    ) -> Arc<Self> {
        let (service_prefix, first_policy) =
            (&server.settings.service_prefix, &policy.members[0].policy);
        Arc::new(Self {
            key_prefix: create_key_prefix(service_prefix, &naming.name, first_policy),
            legacy_prefix: naming
                .legacy_name
                .as_ref()
                .filter(|_| service_prefix.is_empty())
                .map(|name| create_key_prefix("", name, first_policy)),
            suffix: naming.suffix.clone(),
            server,
            default_policy: ArcSwap::new(policy),
            queues: KeyQueues::new(),
            fallback_count: AtomicU64::new(0),
            cache: StateCache::default(),
            fallback: Arc::default(),
            max_fallback_keys,
            hasher: KeyHasher::default(),
            next_loss_report_at: AtomicU64::new(0),
        })
    }

    /// The key's name in Redis. It is of bounded length, so local tables use it too.
    #[inline]
    pub fn create_base_key(&self, key: &[u8]) -> KeyBytes {
        let mut base = KeyBytes::from_slice(&self.key_prefix);
        append_text(&mut base, key);
        base
    }

    #[inline]
    fn check_denial(
        &self,
        member_key: &[u8],
        member: &RemoteMember,
        permits: u64,
        max_wait: u64,
        now: u64,
    ) -> Option<Denied> {
        if permits > member.max_permits {
            return Some(Denied::FOREVER);
        }
        let denial = self.cache.with_state(member_key, |state| {
            state.denial.filter(|_| state.policy == member.script)
        })??;
        let is_refused = denial.permits == permits
            && now < denial.expires_at
            && denial.earliest_ready_at > now.saturating_add(max_wait);
        is_refused.then(|| Denied { wait: denial.latest_ready_at - now })
    }

    /// The refusal of a key under a single default policy, if it is known without asking Redis.
    #[inline]
    pub fn check_base_key(&self, base: &[u8], permits: u64, max_wait: u64) -> Option<Denied> {
        let [member] = &self.default_policy.load().members[..] else { return None };
        self.check_denial(base, member, permits, max_wait, DefaultClock.now_nanos())
    }
}

/// One key of a backend, with the policy that its caller supplied.
#[derive(Clone)]
pub struct RemoteKey {
    pub backend: Arc<RedisBackend>,
    pub supplied_policy: Option<Arc<RemotePolicy>>,
    pub base: Arc<[u8]>,
}

/// A [`RemoteKey`] for the length of one call, in which its policy does not change.
#[derive(Clone)]
pub struct KeyCall {
    pub backend: Arc<RedisBackend>,
    pub policy: Arc<RemotePolicy>,
    pub base: Arc<[u8]>,
    member_keys: SmallVec<[Arc<[u8]>; 1]>,
    pub permits: u64,
}

impl RemoteKey {
    pub fn start_call(&self, permits: u64) -> KeyCall {
        let Self { backend, supplied_policy, base } = self.clone();
        let policy = supplied_policy.unwrap_or_else(|| backend.default_policy.load_full());
        let create_key =
            |(index, member): (usize, &RemoteMember)| match (index, backend.suffix.as_str()) {
                (0, "") => Arc::clone(&base),
                (_, suffix) => create_member_key(&base, suffix, index, &member.policy),
            };
        KeyCall {
            member_keys: policy.members.iter().enumerate().map(create_key).collect(),
            backend,
            policy,
            base,
            permits,
        }
    }

    /// The status of a single policy, as Redis last reported it.
    #[cfg(feature = "http")]
    pub fn get_cached_quota(&self) -> Option<QuotaStatus> {
        let (call, now) = (self.start_call(0), DefaultClock.now_nanos());
        let (key, member) = call.iter_members().next()?;
        let Debt { permits, repaid_at } = call.get_cached_state(key)?.debt;
        Some(QuotaStatus {
            now,
            limit: member.limit,
            remaining: member.limit.saturating_sub(permits),
            reset_at: repaid_at,
        })
    }

    /// The grant of no permits. It has not asked the server for the time, so no reset voids it.
    pub fn create_empty_grant(&self) -> Grant {
        Grant::new(self.compute_hash().wrapping_add(MAX_MICROS), MAX_MICROS, 0, 0, 0)
    }

    pub fn compute_hash(&self) -> u64 {
        self.backend.hasher.hash_one(&*self.base)
    }
}

impl KeyCall {
    fn iter_members(&self) -> impl Iterator<Item = (&Arc<[u8]>, &RemoteMember)> {
        self.member_keys.iter().zip(&self.policy.members)
    }

    fn get_cached_state(&self, key: &[u8]) -> Option<CachedState> {
        self.backend.cache.with_state(key, |state| *state)
    }

    pub fn get_member_count(&self) -> usize {
        self.member_keys.len()
    }

    /// The longest refusal that is known without asking Redis.
    pub fn check_locally(&self, max_wait: u64, now: u64) -> Option<Denied> {
        let denials = self.iter_members().filter_map(|(key, member)| {
            self.backend.check_denial(key, member, self.permits, max_wait, now)
        });
        denials.max_by_key(|denied| denied.wait)
    }

    pub fn clear_denials(&self) {
        self.member_keys
            .iter()
            .for_each(|key| _ = self.backend.cache.with_state(key, |state| state.denial = None));
    }

    pub fn get_legacy_key(&self) -> Option<Arc<[u8]>> {
        let prefix = self.backend.legacy_prefix.as_ref()?;
        Some([prefix, &self.base[self.backend.key_prefix.len()..]].concat().into())
    }

    pub fn is_cached(&self) -> bool {
        self.get_cached_state(&self.member_keys[0]).is_some()
    }

    /// `grant` is the one to settle, which this key must have made.
    pub fn create_members(&self, grant: Option<&Grant>) -> impl Iterator<Item = MemberCall> {
        let bits = self.policy.get_receipt_bits();
        self.iter_members().enumerate().map(move |(index, (key, member))| {
            let debt = self.backend.cache.with_state(key, |state| {
                [state.debt.permits as f64, state.server_repaid_at as f64]
            });
            let grant = grant.map(|grant| {
                let receipt = grant.get_receipt() >> (bits * index as u32) & ((1 << bits) - 1);
                let unused = f64::from(receipt + 1) * member.script.get_receipt_unit(bits) - 1.0;
                let postponement = match member.script.kind {
                    ScriptKind::SlidingWindow => {
                        unpack_postponement(unpack_member_receipt(grant.get_receipt(), index, bits))
                    }
                    _ => 0,
                };
                [
                    grant.get_permits() as f64,
                    grant.due.saturating_add(postponement.div_ceil(1_000)) as f64,
                    self.find_grant_time(grant).unwrap_or(0) as f64,
                    unused,
                ]
            });
            MemberCall {
                key: Arc::clone(key),
                legacy_key: self.get_legacy_key().filter(|_| index == 0),
                policy: member.script,
                permits: self.permits,
                debt: debt.unwrap_or_default(),
                grant: grant.unwrap_or_default(),
            }
        })
    }

    /// When the server made `grant`, if it did so for this key.
    pub fn find_grant_time(&self, grant: &Grant) -> Option<u64> {
        let granted_at = grant.stamp.wrapping_sub(self.backend.hasher.hash_one(&*self.base));
        (granted_at >= MIN_SERVER_TIME
            && granted_at.abs_diff(grant.due) <= MAX_MICROS
            && granted_at <= grant.due.saturating_add(1_000_000))
        .then_some(granted_at)
    }

    /// Caches the members' states, and returns their status.
    pub fn record_reply(
        &self,
        reply: &Reply,
        members: &[MemberReply],
        requested_at: u64,
        now: u64,
    ) -> QuotaStatus {
        let to_local = |start: u64, micros: u64| start.saturating_add(micros.saturating_mul(1_000));
        let (mut merged, mut pause_end) = (None::<QuotaStatus>, 0);
        for ((key, member), answer) in self.iter_members().zip(members) {
            let wait = (answer.wait as u64).max(answer.paused_for);
            let denial = (answer.is_refused && wait > 0).then(|| CachedDenial {
                permits: self.permits,
                earliest_ready_at: to_local(requested_at, wait),
                latest_ready_at: to_local(now, wait),
                expires_at: requested_at + SECOND,
            });
            let (repaid_at, paused_until) = (
                to_local(now, answer.reset_after),
                if answer.paused_for > 0 { to_local(now, answer.paused_for) } else { 0 },
            );
            let (permits, next_expiry) = match member.policy.0.as_gcra() {
                Some(gcra) => (
                    (u128::from(answer.reset_after) * 1_000 * u128::from(gcra.rate.count))
                        .div_ceil(gcra.rate.period.into()) as u64,
                    0,
                ),
                _ => (
                    member.limit - answer.remaining.min(member.limit),
                    to_local(requested_at, answer.receipt as u64),
                ),
            };
            let server_repaid_at = reply.now + answer.reset_after;
            let debt = Debt { permits, repaid_at };
            let state = CachedState {
                sequence: reply.sequence,
                policy: member.script,
                debt,
                server_repaid_at,
                paused_until,
                next_expiry,
                denial,
                fallback_id: 0,
            };
            if answer.has_other_policy {
                // The debt is not in the key's own terms, and would be restored wrongly.
                self.backend.cache.with_state(key, |state| state.denial = None);
            } else {
                self.backend.cache.store_state(key, state, now);
            }
            if answer.was_lost
                && self
                    .backend
                    .next_loss_report_at
                    .fetch_update(Relaxed, Relaxed, |time| {
                        (now >= time).then_some(now + 60 * SECOND)
                    })
                    .is_ok()
            {
                tracing::error!(
                    "Redis lost a key that had debt, which this process has restored. Unless it restarted or failed over, it is evicting keys: set maxmemory-policy to noeviction"
                );
            }
            let status = QuotaStatus {
                now,
                limit: member.limit,
                remaining: answer.remaining,
                reset_at: repaid_at,
            };
            merged = Some(merged.map_or(status, |merged| merged.merge_with(status)));
            pause_end = pause_end.max(paused_until);
        }
        merged.expect("a policy has a member").apply_pause(pause_end)
    }

    pub fn create_grant(&self, reply: &Reply, members: &[MemberReply]) -> Grant {
        let bits = self.policy.get_receipt_bits();
        let receipts =
            self.policy.members.iter().zip(members).enumerate().map(|(index, (member, answer))| {
                let receipt = match member.script.kind {
                    ScriptKind::SlidingWindow => {
                        let own_expiry = member.policy.get_rate().period.div_ceil(1_000)
                            + members[0].wait as u64;
                        pack_postponement(answer.reset_after.saturating_sub(own_expiry) * 1_000)
                            >> (RECEIPT_BITS - bits)
                    }
                    _ => ((answer.receipt / member.script.get_receipt_unit(bits)) as u32)
                        .min((1 << bits) - 1),
                };
                receipt << (bits * index as u32)
            });
        let stamp = self.backend.hasher.hash_one(&*self.base).wrapping_add(reply.now);
        let wait = members[0].wait;
        Grant::new(
            stamp,
            reply.now.saturating_add_signed(wait as i64),
            (wait as u64).saturating_mul(1_000),
            self.permits,
            receipts.sum(),
        )
    }

    /// Estimates from the cached state. For a window it is a lower bound.
    pub fn estimate_ready_time(&self, queued_permits: u64, now: u64) -> ReadyTime {
        let estimate_member = |(key, member): (&Arc<[u8]>, &RemoteMember)| {
            let state = self.get_cached_state(key);
            let debt = state
                .map(|state| state.debt)
                .filter(|debt| debt.repaid_at > now)
                .unwrap_or_default();
            let ready_time = match member.policy.0.as_gcra() {
                _ if self.permits > member.max_permits => ReadyTime::new(NEVER),
                Some(gcra) => {
                    let word = gcra.get_initial_arrival_time(now, debt);
                    gcra.get_ready_time(&(), word, now, queued_permits, self.permits)
                }
                _ => {
                    let cycle_count = (debt
                        .permits
                        .saturating_add(queued_permits)
                        .saturating_add(self.permits - 1))
                        / member.limit;
                    let first_cycle = state.map_or(0, |state| state.next_expiry).max(now);
                    let later_cycles = cycle_count
                        .saturating_sub(1)
                        .saturating_mul(member.policy.get_rate().period);
                    ReadyTime::new(if cycle_count == 0 {
                        now
                    } else {
                        first_cycle.saturating_add(later_cycles)
                    })
                }
            };
            ready_time.merge_with(ReadyTime::new(state.map_or(0, |state| state.paused_until)))
        };
        self.iter_members().map(estimate_member).fold(ReadyTime::default(), ReadyTime::merge_with)
    }

    /// Each member as Redis last reported it.
    pub fn get_cached_bursts(&self, now: u64) -> [Option<Burst>; MAX_MEMBERS] {
        let mut bursts = self.iter_members().map(|(key, member)| {
            let debt = self.get_cached_state(key).map(|state| state.debt).unwrap_or_default();
            let remaining = member.limit.saturating_sub(debt.permits);
            let status =
                QuotaStatus { now, limit: member.limit, remaining, reset_at: debt.repaid_at };
            let (kind, rate) = member.policy.0.describe_burst();
            Burst { kind, rate, status }
        });
        std::array::from_fn(|_| bursts.next())
    }

    pub fn get_cached_pause_end(&self) -> u64 {
        self.get_cached_state(&self.member_keys[0]).map_or(0, |state| state.paused_until)
    }

    /// Runs `operation` on the in-process limit, which starts from the cached state. `None` if the
    /// server has another kind of fallback.
    pub fn with_fallback<T>(&self, operation: impl FnOnce(&dyn Limit) -> T) -> Option<T> {
        let RedisBackend { server, fallback, cache, max_fallback_keys, .. } = &*self.backend;
        if server.fallback != Fallback::InProcess {
            return None;
        }
        let store = fallback.open_store(&server.router, || {
            FallbackStore::new(
                &self.backend.default_policy.load().list_policies(),
                *max_fallback_keys,
            )
        });
        let (seeding, now, mut seed) =
            (lock_mutex(&fallback.seeding), DefaultClock.now_nanos(), None);
        for (index, key) in self.member_keys.iter().enumerate() {
            cache.with_state(key, |state| {
                if std::mem::replace(&mut state.fallback_id, store.id) != store.id {
                    let seed = seed.get_or_insert(FallbackSeed {
                        debts: Default::default(),
                        paused_for: state.paused_until.saturating_sub(now),
                    });
                    seed.debts[index] =
                        Debt { repaid_at: state.debt.repaid_at.saturating_sub(now), ..state.debt };
                }
            });
        }
        let _seeding = seed.is_some().then_some(seeding);
        Some(store.with_key(&self.base, &self.policy.list_policies(), seed, operation))
    }

    pub fn has_fallback_store(&self) -> bool {
        self.backend.fallback.get_store().is_some()
    }

    /// Forgets what this process knows of the key.
    pub fn reset_locally(&self) {
        self.member_keys.iter().for_each(|key| self.backend.cache.remove_state(key));
        if let Some(store) = self.backend.fallback.get_store() {
            store.reset_key(&self.base);
        }
    }
}
