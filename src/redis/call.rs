//! One key for the length of one call: what is sent for it, and what its reply means.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::backend::RedisBackend;
use super::cache::{CachedDenial, KeyState, MemberState};
use super::driver::spawn_task;
use super::keys::{OtherKeys, create_member_key};
use super::policy::{RemoteMember, RemotePolicy};
use super::script::{
    MAX_MICROS, MemberCall, MemberReply, Operation, Reply, ScriptKind, ScriptPolicy,
};
use crate::algorithm::sliding_log::receipt::{pack_postponement, unpack_postponement};
use crate::algorithm::{Algorithm, Burst, QuotaStatus, ReadyTime};
use crate::outcome::{Grant, NEVER, RECEIPT_BITS, ServerStatus, unpack_member_receipt};
use crate::rate::SECOND;
use crate::store::MAX_MEMBERS;

/// Every time on a server is later than this (2017), which tells its grants from others.
const MIN_SERVER_TIME: u64 = 1_500_000_000_000_000;

/// Replies that are further apart in the server's microseconds are ordered by their arrival, since its
/// clock may have stepped back.
const MAX_REORDERING: u64 = 5_000_000;

pub type MemberCalls = SmallVec<[MemberCall; 1]>;

/// A key whose policy does not change.
#[derive(Clone)]
pub struct KeyCall {
    pub backend: Arc<RedisBackend>,
    pub policy: Arc<RemotePolicy>,
    pub base: Arc<[u8]>,
    pub permits: u64,
    /// Set if the call has a last member for a server's status. Only `ApplyStatus` reads the value.
    pub server_status: Option<ServerStatus>,
}

pub const NO_STATUS: ServerStatus = ServerStatus {
    limit: 0,
    remaining: 0,
    reset_after: std::time::Duration::ZERO,
    is_refilling: false,
};

fn add_micros(start: u64, micros: u64) -> u64 {
    start.saturating_add(micros.saturating_mul(1_000))
}

fn get_longest_pause(members: &[MemberReply]) -> u64 {
    members.iter().map(|member| member.paused_for).max().unwrap_or(0)
}

/// The longest wait of any member, in microseconds.
pub fn get_longest_wait(members: &[MemberReply]) -> u64 {
    members.iter().map(|member| (member.wait as u64).max(member.paused_for)).max().unwrap_or(0)
}

impl KeyCall {
    pub fn open_state<T>(&self, now: u64, operation: impl FnOnce(&mut KeyState) -> T) -> T {
        self.backend.cache.open_state(&self.base, &self.policy, now, operation)
    }

    /// Each member's state, and the end of the pause.
    fn get_cached_members(&self) -> ([MemberState; MAX_MEMBERS], u64) {
        let copy_state = |state: &mut KeyState| {
            let get_member = |index| state.members.get(index).copied().unwrap_or_default();
            (std::array::from_fn(get_member), state.paused_until)
        };
        self.backend.cache.with_state(&self.base, copy_state).unwrap_or_default()
    }

    pub fn get_member_count(&self) -> usize {
        self.policy.members.len() + usize::from(self.server_status.is_some())
    }

    /// Makes this call and all later ones include the server's status.
    pub fn start_following(&mut self) {
        self.backend.is_following.store(true, Relaxed);
        self.server_status = Some(NO_STATUS);
    }

    pub fn clear_denial(&self) {
        self.backend.cache.with_state(&self.base, |state| state.denial = None);
    }

    pub fn get_legacy_key(&self) -> Option<Arc<[u8]>> {
        let prefix =
            self.backend.legacy_prefix.as_ref().filter(|_| !self.policy.keys.skips_legacy_key)?;
        Some([prefix, &self.base[self.backend.key_prefix.len()..]].concat().into())
    }

    /// The call's members, after it has queued the key's report if there is one.
    pub fn prepare_members(
        &self,
        operation: Operation,
        grant: Option<&Grant>,
        now: u64,
    ) -> MemberCalls {
        let (members, has_report) = self.create_members(operation, grant, now);
        if has_report && !self.backend.router.is_node_down(&self.base) {
            self.start_report().map(spawn_task);
        }
        members
    }

    /// `grant` is the one to settle, which this key must have made. Also returns whether the
    /// fallback has anything to report.
    pub fn create_members(
        &self,
        operation: Operation,
        grant: Option<&Grant>,
        now: u64,
    ) -> (MemberCalls, bool) {
        let RedisBackend { cache, suffix, .. } = &*self.backend;
        let create_member = |(index, member): (usize, &RemoteMember)| {
            let create_key =
                |own: &String| create_member_key(&self.base, [suffix, own], index, &member.policy);
            let (keys, key) = (&self.policy.keys, create_key(&self.policy.keys.own));
            let other_keys = OtherKeys {
                legacy: self.get_legacy_key(),
                preferred: keys.preferred.as_ref().map(create_key),
                sources: keys.sources.each_ref().map(|source| source.as_ref().map(create_key)),
                report_marker: None,
            };
            MemberCall {
                other_keys: (other_keys.list_keys() != [None; 5]).then(|| Box::new(other_keys)),
                grant: grant.map(|grant| self.encode_grant(grant, index)).unwrap_or_default(),
                ..MemberCall::new(key, member.script, self.permits)
            }
        };
        let mut members: MemberCalls =
            self.policy.members.iter().enumerate().map(create_member).collect();
        let can_create =
            !matches!(operation, Operation::Status | Operation::Refund | Operation::Reset);
        let max_keys = self.backend.get_max_keys().filter(|_| can_create);
        let mut read_state = |state: &mut KeyState| {
            let must_exist =
                max_keys.is_some_and(|max_keys| !cache.count_key(state, max_keys, now + SECOND));
            let (seen_at, _) = state.reply_order.unwrap_or_default();
            for (member, cached) in members.iter_mut().zip(&state.members) {
                member.debt =
                    [cached.debt.permits as f64, cached.server_repaid_at as f64, seen_at as f64];
                member.must_exist = must_exist;
            }
            state.unreported.is_some()
        };
        let has_report = match max_keys {
            Some(max_keys) => {
                cache.sweep_expired(max_keys, now);
                self.open_state(now, read_state)
            }
            None => cache.with_state(&self.base, &mut read_state).unwrap_or(false),
        };
        if let Some(status) = self
            .server_status
            .filter(|_| !matches!(operation, Operation::Pause | Operation::Report))
        {
            let key = create_member_key(
                &self.base,
                [suffix, "server"],
                0,
                &self.policy.members[0].policy,
            );
            let member =
                MemberCall::new(key, ScriptPolicy::from_server_status(status), self.permits);
            members.push(MemberCall { grant: members[0].grant, ..member });
        }
        (members, has_report)
    }

    fn encode_grant(&self, grant: &Grant, index: usize) -> [f64; 4] {
        let (bits, script) = (self.policy.get_receipt_bits(), self.policy.members[index].script);
        let receipt = grant.get_receipt() >> (bits * index as u32) & ((1 << bits) - 1);
        let postponement = match script.kind {
            ScriptKind::SlidingWindow => {
                unpack_postponement(unpack_member_receipt(grant.get_receipt(), index, bits))
            }
            _ => 0,
        };
        [
            grant.get_permits() as f64,
            grant.due.saturating_add(postponement.div_ceil(1_000)) as f64,
            self.find_grant_time(grant).unwrap_or(0) as f64,
            f64::from(receipt + 1) * script.get_receipt_unit(bits) - 1.0,
        ]
    }

    /// When the server made `grant`, if it did so for this key.
    pub fn find_grant_time(&self, grant: &Grant) -> Option<u64> {
        let granted_at = grant.stamp.wrapping_sub(self.backend.hasher.hash_one(&*self.base));
        (granted_at >= MIN_SERVER_TIME
            && granted_at.abs_diff(grant.due) <= MAX_MICROS
            && granted_at <= grant.due.saturating_add(1_000_000))
        .then_some(granted_at)
    }

    /// Keeps the members' states, unless a later reply's are known.
    pub fn record_reply(
        &self,
        state: &mut KeyState,
        reply: &Reply,
        members: &[MemberReply],
        requested_at: u64,
        now: u64,
    ) {
        if members.iter().any(|member| member.was_lost)
            && self.backend.loss_events.try_acquire().is_ok()
        {
            tracing::error!(
                "Redis lost a key or its debt, which this process has restored. Unless it restarted or failed over, it is evicting keys: set maxmemory-policy to noeviction"
            );
        }
        if members.iter().any(|member| member.has_other_policy) {
            // The debt is not in the key's own terms, and would be restored wrongly.
            state.denial = None;
            return;
        }
        if state.was_reported_by(requested_at) {
            state.fallback_id = 0;
        }
        let is_outdated = |(time, sequence): (u64, u64)| match time.abs_diff(reply.now) {
            1..=MAX_REORDERING => time > reply.now,
            _ => sequence > reply.sequence,
        };
        if state.reply_order.is_some_and(is_outdated) {
            return;
        }
        state.reply_order = Some((reply.now, reply.sequence));
        if !Arc::ptr_eq(&state.policy, &self.policy) {
            state.policy = Arc::clone(&self.policy);
        }
        let wait = get_longest_wait(members);
        state.denial = (members[0].is_refused && wait > 0).then(|| CachedDenial {
            permits: self.permits,
            earliest_ready_at: add_micros(requested_at, wait),
            latest_ready_at: add_micros(now, wait),
            expires_at: requested_at + SECOND,
        });
        let paused_for = get_longest_pause(members);
        state.paused_until = if paused_for > 0 { add_micros(now, paused_for) } else { 0 };
        for ((cached, member), answer) in
            state.members.iter_mut().zip(&self.policy.members).zip(members)
        {
            *cached = MemberState {
                debt: member.compute_debt(
                    answer.remaining,
                    answer.reset_after.saturating_mul(1_000),
                    now,
                ),
                server_repaid_at: reply.now + answer.reset_after,
                next_expiry: add_micros(requested_at, answer.receipt as u64),
            };
            state.expires_at = state.expires_at.max(cached.debt.repaid_at).max(state.paused_until);
        }
    }

    pub fn compute_status(&self, members: &[MemberReply], now: u64) -> QuotaStatus {
        let statuses = self.policy.members.iter().zip(members).map(|(member, answer)| {
            let reset_at = add_micros(now, answer.reset_after);
            QuotaStatus { now, limit: member.limit, remaining: answer.remaining, reset_at }
        });
        let mut status = statuses.reduce(QuotaStatus::merge_with).expect("a policy has a member");
        if let Some(server) = members.get(self.policy.members.len()) {
            status.remaining = status.remaining.min(server.remaining);
            status.reset_at = status.reset_at.max(add_micros(now, server.reset_after));
        }
        status.apply_pause(add_micros(now, get_longest_pause(members)))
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
                    kind => {
                        let used_permits = member.limit.saturating_sub(answer.remaining) as f64;
                        let value = if kind == ScriptKind::FixedWindow {
                            used_permits
                        } else {
                            answer.receipt
                        };
                        ((value / member.script.get_receipt_unit(bits)) as u32).min((1 << bits) - 1)
                    }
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
        let (cached, paused_until) = self.get_cached_members();
        let estimate_member = |(member, cached): (&RemoteMember, MemberState)| {
            let debt = Some(cached.debt).filter(|debt| debt.repaid_at > now).unwrap_or_default();
            if self.permits > member.max_permits {
                return ReadyTime::new(NEVER);
            } else if let Some(gcra) = member.policy.0.as_gcra() {
                let word = gcra.get_initial_arrival_time(now, debt);
                return gcra.get_ready_time(&(), word, now, queued_permits, self.permits);
            }
            let earlier_permits = debt.permits.saturating_add(queued_permits);
            ReadyTime::new(match earlier_permits.saturating_add(self.permits - 1) / member.limit {
                0 => now,
                cycle_count => (cycle_count - 1)
                    .saturating_mul(member.policy.get_rate().period)
                    .saturating_add(cached.next_expiry.max(now)),
            })
        };
        let ready_times = self.policy.members.iter().zip(cached).map(estimate_member);
        ready_times.fold(ReadyTime::new(paused_until), ReadyTime::merge_with)
    }

    /// Each member as Redis last reported it.
    pub fn get_cached_bursts(&self, now: u64) -> [Option<Burst>; MAX_MEMBERS] {
        let members = self.policy.members.iter().zip(self.get_cached_members().0);
        let mut bursts = members.map(|(member, MemberState { debt, .. })| {
            let (kind, rate) = member.policy.0.describe_burst();
            let (remaining, reset_at) =
                (member.estimate_remaining(debt, now), debt.repaid_at.max(now));
            let status = QuotaStatus { now, limit: member.limit, remaining, reset_at };
            Burst { kind, rate, status }
        });
        std::array::from_fn(|_| bursts.next())
    }

    pub fn get_cached_quota(&self, now: u64) -> QuotaStatus {
        let statuses = self.get_cached_bursts(now).into_iter().flatten().map(|burst| burst.status);
        self.add_prefetched(
            statuses.reduce(QuotaStatus::merge_with).expect("a policy has a member"),
        )
    }

    /// Redis counts this process's prefetched permits as used.
    pub fn add_prefetched(&self, status: QuotaStatus) -> QuotaStatus {
        let count_permits = |state: &mut KeyState| state.count_prefetched(&self.policy, status.now);
        let permits = self.backend.cache.with_state(&self.base, count_permits).unwrap_or(0);
        QuotaStatus {
            remaining: status.remaining.saturating_add(permits).min(status.limit),
            ..status
        }
    }

    pub fn get_cached_pause_end(&self) -> u64 {
        self.get_cached_members().1
    }
}
