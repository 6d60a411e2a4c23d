//! A batch of calls as the script's arguments, and its reply as theirs.
//!
//! A *run* is consecutive calls for immediate permits from one key. Its sum is sent before it, and
//! if the script grants that, it skips the calls. So a hot key costs the server one call a batch.

use std::collections::HashMap;
use std::time::Duration;

use ::redis::Cmd;
use smallvec::SmallVec;

use super::script::{
    Call, MemberCall, MemberReply, Operation, Reply, SCRIPT, SOURCE, ScriptKind, ScriptPolicy,
    push_numbers,
};

const MEMBER_BYTES: usize = 39;
const REPLY_BYTES: usize = 41;

/// Where a run's length is in the record of its sum.
const RUN_BYTES_OFFSET: usize = MEMBER_BYTES + 16;

pub enum CallReply {
    Decided(Reply),
    /// The script has run out of time before this call.
    Deferred,
    Rejected(&'static str),
}

/// One call of the script.
pub struct EncodedBatch<'a> {
    source_calls: &'a [&'a Call],
    keys: Vec<&'a [u8]>,
    key_indices: HashMap<&'a [u8], u16, crate::KeyHasher>,
    record_index: u16,
    /// No key after this many is a string.
    string_count: u16,
    policies: Vec<ScriptPolicy>,
    calls: Vec<u8>,
}

fn get_summable(call: &Call) -> Option<&MemberCall> {
    let [member] = &call.members[..] else { return None };
    let is_immediate = call.operation == Operation::Reserve && call.duration == 0 && call.lag == 0;
    (is_immediate && member.policy.is_additive() && !member.must_exist).then_some(member)
}

fn split_runs<'a>(calls: &'a [&'a Call]) -> impl Iterator<Item = &'a [&'a Call]> {
    calls.chunk_by(|first, second| {
        get_summable(first)
            .zip(get_summable(second))
            .is_some_and(|(first, second)| first.key == second.key && first.policy == second.policy)
    })
}

fn sum_permits(run: &[&Call]) -> u64 {
    run.iter().map(|call| call.members[0].permits).fold(0, u64::saturating_add)
}

fn parse_member(bytes: &[u8; REPLY_BYTES]) -> MemberReply {
    let [flags, numbers @ ..] = bytes;
    let [wait, remaining, reset_after, paused_for, receipt] =
        std::array::from_fn(|index| f64::from_le_bytes(numbers.as_chunks().0[index]));
    let [remaining, reset_after, paused_for] =
        [remaining, reset_after.ceil(), paused_for].map(|number| number as u64);
    let [is_refused, was_lost, has_other_policy, is_missing, needs_server_member] =
        [1, 2, 4, 8, 16].map(|bit| flags & bit != 0);
    MemberReply {
        is_refused,
        was_lost,
        has_other_policy,
        is_missing,
        needs_server_member,
        wait,
        remaining,
        reset_after,
        paused_for,
        receipt,
    }
}

impl<'a> EncodedBatch<'a> {
    /// `record_key` holds the last batch's reply, which makes sending it again harmless.
    pub fn new(
        first_key: Option<&'a [u8]>,
        record_key: Option<&'a [u8]>,
        calls: &'a [&'a Call],
    ) -> Self {
        let keys: Vec<_> = first_key.into_iter().chain(record_key).collect();
        let record_index = record_key.map_or(0, |_| keys.len() as u16);
        let mut batch = Self {
            source_calls: calls,
            keys,
            key_indices: HashMap::with_capacity_and_hasher(calls.len(), Default::default()),
            record_index,
            string_count: record_index,
            policies: Vec::new(),
            calls: Vec::with_capacity(MEMBER_BYTES * (calls.len() + 4)),
        };
        for run in split_runs(calls) {
            let length_offset = batch.calls.len() + RUN_BYTES_OFFSET;
            if let [first, _, ..] = run {
                batch.push_member(first, 0, Some(sum_permits(run)));
            }
            let run_start = batch.calls.len();
            for call in run {
                (0..call.members.len()).for_each(|index| batch.push_member(call, index, None));
            }
            if run.len() > 1 {
                let run_bytes = (batch.calls.len() - run_start) as u16;
                batch.calls[length_offset..][..2].copy_from_slice(&run_bytes.to_le_bytes());
            }
        }
        batch
    }

    fn intern_key(&mut self, key: &'a [u8], is_string: bool) -> u16 {
        let index = *self.key_indices.entry(key).or_insert_with(|| {
            self.keys.push(key);
            self.keys.len() as u16
        });
        if is_string {
            self.string_count = self.string_count.max(index);
        }
        index
    }

    fn push_member(&mut self, call: &'a Call, index: usize, run_permits: Option<u64>) {
        let member = &call.members[index];
        let is_string =
            member.policy.kind != ScriptKind::SlidingWindow || call.operation == Operation::Report;
        let key_index = self.intern_key(&member.key, is_string);
        let policy_index =
            self.policies.iter().position(|policy| *policy == member.policy).unwrap_or_else(|| {
                self.policies.push(member.policy);
                self.policies.len() - 1
            });
        let next_member = match call.members.get(index + 1) {
            None => 0,
            Some(next) => 1 + u8::from(next.policy.kind == ScriptKind::Server),
        };
        let has_options = run_permits.is_some()
            || (call.duration, call.lag) != (0, 0)
            || member.must_exist
            || member.other_keys.is_some();
        self.calls.extend([call.operation as u8, next_member, has_options.into()]);
        self.calls
            .extend([key_index, policy_index as u16 + 1].map(u16::to_le_bytes).as_flattened());
        push_numbers(&mut self.calls, &[run_permits.unwrap_or(member.permits) as f64]);
        push_numbers(&mut self.calls, &member.debt);
        if has_options {
            push_numbers(&mut self.calls, &[call.duration as f64, call.lag as f64]);
            self.calls.extend([0, 0, member.must_exist.into()]);
            let other_keys = member.other_keys.as_deref().map(|keys| keys.list_keys());
            for key in other_keys.unwrap_or_default() {
                let index = key.map_or(0, |key| self.intern_key(key, is_string));
                self.calls.extend(index.to_le_bytes());
            }
        }
        if call.operation as u8 >= Operation::Refund as u8 {
            push_numbers(&mut self.calls, &member.grant);
        }
    }

    /// With the script's source, the command also loads it on the keys' node.
    pub fn to_command(
        &self,
        sequence: u64,
        record_ttl: Duration,
        server_time: u64,
        has_source: bool,
    ) -> Cmd {
        let mut header = Vec::new();
        push_numbers(&mut header, &[sequence as f64, record_ttl.as_millis() as f64]);
        header.extend([self.record_index, self.string_count].map(u16::to_le_bytes).as_flattened());
        self.policies.iter().for_each(|policy| policy.write_policy(&mut header, server_time));
        let mut command =
            Cmd::with_capacity(self.keys.len() + 5, 64 * self.keys.len() + self.calls.len() + 256);
        let (name, script) =
            if has_source { ("EVAL", SOURCE) } else { ("EVALSHA", SCRIPT.get_hash()) };
        command.arg(name).arg(script).arg(self.keys.len()).arg(&self.keys);
        command.arg(&header[..]).arg(&self.calls[..]);
        command
    }

    /// The server's time, and a reply for each call.
    pub fn parse_replies(
        &self,
        bytes: &[u8],
        first_sequence: u64,
    ) -> Option<(u64, Vec<CallReply>)> {
        let (now, bytes) = bytes.split_first_chunk()?;
        let (member_count, bytes) = bytes.split_first_chunk()?;
        let (members, foreign_keys) =
            bytes.split_at_checked(u32::from_le_bytes(*member_count) as usize * REPLY_BYTES)?;
        let (now, mut parsed) =
            (f64::from_le_bytes(*now) as u64, members.as_chunks().0.iter().map(parse_member));
        let is_foreign = |member: &MemberCall| {
            let mut indices =
                foreign_keys.as_chunks().0.iter().map(|index| u16::from_le_bytes(*index));
            indices.any(|index| self.key_indices[&*member.key] == index)
        };
        let mut replies = Vec::with_capacity(self.source_calls.len());
        for run in split_runs(self.source_calls) {
            let sum = (run.len() > 1).then(|| parsed.next()).flatten();
            let (mut was_lost, mut earlier_permits) = (sum.is_some_and(|sum| sum.was_lost), 0);
            let granted_sum = sum.filter(|sum| !sum.is_refused).map(|sum| (sum, sum_permits(run)));
            for call in run {
                let mut members = SmallVec::<[MemberReply; 1]>::new();
                if let Some((sum, total_permits)) = granted_sum {
                    let receipt =
                        sum.receipt - call.members[0].policy.get_receipt_cost(earlier_permits);
                    earlier_permits += call.members[0].permits;
                    let remaining = sum.remaining + (total_permits - earlier_permits);
                    members.push(MemberReply { was_lost: false, remaining, receipt, ..sum });
                } else {
                    members.extend(parsed.by_ref().take(call.members.len()));
                }
                replies.push(if members.len() < call.members.len() {
                    CallReply::Deferred
                } else if call.members.iter().any(is_foreign) {
                    CallReply::Rejected("a Redis key holds foreign data")
                } else if members.iter().any(|member| member.is_missing) {
                    CallReply::Rejected("this process has added max_keys keys to Redis, and adds no more until some expire")
                } else {
                    members[0].was_lost |= std::mem::take(&mut was_lost);
                    CallReply::Decided(Reply { now, sequence: first_sequence + replies.len() as u64, members })
                });
            }
        }
        Some((now, replies))
    }
}
