//! One named limit on one server, whatever its policy's type.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwap;
use futures_util::future::join_all;

use super::cache::{KeyState, StateCache};
use super::call::{KeyCall, NO_STATUS};
use super::error::ConnectionError;
use super::fallback::FallbackCell;
use super::keys::{KeyBytes, KeyNaming, append_text, create_key_prefix};
use super::policy::RemotePolicy;
use super::queued::{CallOutcome, CallSettings, OutcomeReceiver, QueuedCall};
use super::router::Router;
use super::script::{Call, MAX_MICROS, Operation};
use super::server::Server;
use crate::KeyHasher;
use crate::algorithm::Decision;
use crate::clock::{Clock, DefaultClock};
use crate::outcome::{Denied, Grant};
use crate::wait::keyed::KeyQueues;
use crate::wait::queue::Suspension;
use crate::{Limiter, Rate, TokenBucket};

#[cfg(feature = "http")]
#[derive(Clone, Copy, Default)]
pub struct BackendOptions {
    pub max_keys: Option<usize>,
    pub prefetches: bool,
}

pub struct RedisBackend {
    pub(super) router: Arc<Router>,
    pub(super) settings: ArcSwap<CallSettings>,
    pub default_policy: ArcSwap<RemotePolicy>,
    pub(super) queues: KeyQueues<Vec<u8>>,
    /// Decisions that the fallback has made.
    pub(super) fallback_count: Arc<AtomicU64>,
    pub(super) key_prefix: KeyBytes,
    pub(super) legacy_prefix: Option<KeyBytes>,
    pub(super) suffix: String,
    pub(super) cache: StateCache,
    pub(super) fallback: FallbackCell,
    /// `usize::MAX` for no cap.
    max_keys: AtomicUsize,
    pub(super) prefetches: AtomicBool,
    /// Whether any key follows a server's status, so that calls must include that.
    pub(super) is_following: AtomicBool,
    /// Ties a grant to this limiter and its key.
    pub(super) hasher: KeyHasher,
    pub(super) loss_events: Limiter<TokenBucket>,
}

impl RedisBackend {
    pub fn new(
        server: Server,
        naming: &KeyNaming,
        policy: Arc<RemotePolicy>,
        fallback_count: Arc<AtomicU64>,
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
            router: server.router,
            settings: ArcSwap::new(server.settings),
            default_policy: ArcSwap::new(policy),
            queues: KeyQueues::new(),
            fallback_count,
            cache: StateCache::default(),
            fallback: FallbackCell::default(),
            max_keys: AtomicUsize::new(usize::MAX),
            prefetches: AtomicBool::new(false),
            is_following: AtomicBool::new(false),
            hasher: KeyHasher::default(),
            loss_events: Limiter::new(TokenBucket::new(Rate::per_minute(1))),
        })
    }

    /// Takes the timeout and the fallback of `server`, which has the same prefix.
    #[cfg(feature = "http")]
    pub fn apply_settings(&self, server: &Server, options: BackendOptions) {
        self.settings.store(Arc::clone(&server.settings));
        self.max_keys.store(options.max_keys.unwrap_or(usize::MAX), Relaxed);
        self.prefetches.store(options.prefetches, Relaxed);
    }

    pub(super) fn get_max_keys(&self) -> Option<usize> {
        Some(self.max_keys.load(Relaxed)).filter(|max_keys| *max_keys != usize::MAX)
    }

    /// Replaces the default policy. Waiters' reservations are recalled under the old one first.
    pub fn replace_default_policy(self: &Arc<Self>, policy: Arc<RemotePolicy>) {
        let select_key = |base: Vec<u8>| RemoteKey::new(self, base.into());
        let keys: Vec<_> = self.queues.collect_keys().into_iter().map(select_key).collect();
        let _suspensions: Vec<_> =
            keys.iter().map(|key| Suspension::new(key, usize::MAX)).collect();
        self.default_policy.store(policy);
    }

    /// The key's name in Redis. It is of bounded length, so local tables use it too.
    #[inline]
    pub fn create_base_key(&self, key: &[u8]) -> KeyBytes {
        let mut base = KeyBytes::from_slice(&self.key_prefix);
        append_text(&mut base, key);
        base
    }

    /// The decision, if it is known without asking Redis.
    #[inline]
    pub(super) fn decide_locally(
        self: &Arc<Self>,
        base: &[u8],
        policy: &Arc<RemotePolicy>,
        permits: u64,
        max_wait: u64,
    ) -> Option<Decision<Grant>> {
        if !policy.can_ever_grant(permits) {
            return Some(Err(Denied::FOREVER));
        }
        let (decision, lot_size) = self.cache.with_state(base, |state| {
            let now = DefaultClock.now_nanos();
            if state.stock.is_some()
                && permits > 0
                && let Some(grant) = state.take_prefetched(policy, permits, now)
            {
                return Some((Ok(grant), self.record_demand(state, policy, permits, now)));
            }
            Some((Err(state.check_denial(policy, permits, max_wait, now)?), None))
        })??;
        self.start_prefetch(base, policy, lot_size);
        Some(decision)
    }

    /// The size of a lot to prefetch after this grant.
    #[inline]
    pub(super) fn record_demand(
        &self,
        state: &mut KeyState,
        policy: &RemotePolicy,
        permits: u64,
        now: u64,
    ) -> Option<u64> {
        // A server's status must know when each permit was granted.
        (self.prefetches.load(Relaxed) && !self.is_following.load(Relaxed))
            .then(|| state.record_demand(policy, permits, now))?
    }

    #[inline]
    pub(super) fn start_prefetch(
        self: &Arc<Self>,
        base: &[u8],
        policy: &Arc<RemotePolicy>,
        size: Option<u64>,
    ) {
        if let Some(size) = size {
            let supplied_policy = Some(Arc::clone(policy));
            RemoteKey { supplied_policy, ..RemoteKey::new(self, base.into()) }.start_prefetch(size);
        }
    }

    /// Each key in the cache, without the limit's prefix.
    #[cfg(feature = "http")]
    pub fn collect_cached_statuses(self: &Arc<Self>) -> Vec<(String, crate::Status)> {
        let (mut calls, now) = (Vec::new(), DefaultClock.now_nanos());
        self.cache.visit_states(|base, state| {
            let supplied_policy = Some(Arc::clone(&state.policy));
            calls.push(
                RemoteKey { supplied_policy, ..RemoteKey::new(self, Arc::clone(base)) }
                    .into_call(0),
            );
        });
        let describe_key = |call: KeyCall| {
            let name = percent_encoding::percent_decode(&call.base[self.key_prefix.len()..])
                .decode_utf8_lossy();
            (
                name.into(),
                call.get_cached_quota(now).apply_pause(call.get_cached_pause_end()).to_status(),
            )
        };
        calls.into_iter().map(describe_key).collect()
    }

    /// Queues `call` at once.
    pub(super) fn submit_call(
        &self,
        call: Call,
        cancellation: Option<Arc<AtomicBool>>,
    ) -> OutcomeReceiver {
        let (mut queued, receiver) = QueuedCall::new(call, self.settings.load_full());
        queued.cancellation = cancellation;
        self.router.submit_call(queued);
        receiver
    }

    /// Charges a key of each of the policy's kinds on every node, and reads one of the limit's own keys.
    pub async fn check_connection(self: &Arc<Self>) -> Result<(), ConnectionError> {
        let (policy, settings) = (self.default_policy.load_full(), self.settings.load_full());
        let run_calls = async |calls: Vec<Call>| {
            let receivers =
                calls.into_iter().map(|call| self.submit_call(call, None).wait_for_outcome());
            join_all(receivers.collect::<Vec<_>>()).await.into_iter().try_for_each(|outcome| {
                match outcome {
                    CallOutcome::Failed(cause) => Err(cause),
                    _ => Ok(()),
                }
            })
        };
        let kinds = policy.members.iter().map(|member| member.script.kind);
        let create_checks =
            |slot| Call::create_checks(kinds.clone(), &settings.service_prefix, slot);
        // The first call finds out whether the server is a cluster.
        run_calls(create_checks(None)).await?;
        run_calls(
            self.router.list_node_slots().into_iter().map(Some).flat_map(create_checks).collect(),
        )
        .await?;
        let call = RemoteKey::new(self, self.key_prefix[..].into()).start_call(0);
        let (members, _) = call.create_members(Operation::Status, None, DefaultClock.now_nanos());
        run_calls(vec![Call { operation: Operation::Status, duration: 0, lag: 0, members }]).await
    }
}

/// One key of a backend, with the policy that its caller supplied.
#[derive(Clone)]
pub struct RemoteKey {
    pub backend: Arc<RedisBackend>,
    pub supplied_policy: Option<Arc<RemotePolicy>>,
    pub base: Arc<[u8]>,
}

impl RemoteKey {
    pub fn new(backend: &Arc<RedisBackend>, base: Arc<[u8]>) -> Self {
        Self { backend: Arc::clone(backend), supplied_policy: None, base }
    }

    pub fn start_call(&self, permits: u64) -> KeyCall {
        self.clone().into_call(permits)
    }

    pub fn into_call(self, permits: u64) -> KeyCall {
        let Self { backend, supplied_policy, base } = self;
        let policy = supplied_policy.unwrap_or_else(|| backend.default_policy.load_full());
        let server_status = backend.is_following.load(Relaxed).then_some(NO_STATUS);
        KeyCall { backend, policy, base, permits, server_status }
    }

    /// The grant of no permits. It has not asked the server for the time, so no reset voids it.
    pub fn create_empty_grant(&self) -> Grant {
        Grant::new(self.compute_hash().wrapping_add(MAX_MICROS), MAX_MICROS, 0, 0, 0)
    }

    pub fn compute_hash(&self) -> u64 {
        self.backend.hasher.hash_one(&*self.base)
    }
}
