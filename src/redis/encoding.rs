//! A batch of calls as the script's arguments, and its reply as theirs.
//!
//! A *run* is consecutive calls for immediate permits from one key. Its sum is sent before it, and
//! if the script grants that, it skips the calls. So a hot key costs the server one call a batch.

use std::collections::HashMap;

use ::redis::Cmd;
use smallvec::SmallVec;

use super::script::{
    Call, MemberCall, MemberReply, Operation, Reply, SCRIPT, SOURCE, ScriptPolicy, push_numbers,
};

const CALL_BYTES: usize = 48;
const REPLY_BYTES: usize = 41;
const RESERVE_RUN: u8 = 7;

/// One call of the script.
pub struct EncodedBatch<'a> {
    source_calls: &'a [&'a Call],
    keys: Vec<&'a [u8]>,
    key_indices: HashMap<&'a [u8], u16, crate::KeyHasher>,
    policies: Vec<ScriptPolicy>,
    calls: Vec<u8>,
}

fn get_summable(call: &Call) -> Option<&MemberCall> {
    let [member] = &call.members[..] else { return None };
    let is_immediate = call.operation == Operation::Reserve && call.duration == 0 && call.lag == 0;
    (is_immediate && member.policy.is_additive()).then_some(member)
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

fn parse_member(bytes: &mut &[u8]) -> Option<MemberReply> {
    let [flags, numbers @ ..] = bytes.split_off(..REPLY_BYTES)? else { return None };
    let [wait, remaining, reset_after, paused_for, receipt] =
        std::array::from_fn(|index| f64::from_le_bytes(numbers.as_chunks().0[index]));
    let [remaining, reset_after, paused_for] =
        [remaining, reset_after, paused_for].map(|number| number as u64);
    let [is_refused, was_lost, has_other_policy] = [1, 2, 4].map(|bit| flags & bit != 0);
    Some(MemberReply {
        is_refused,
        was_lost,
        has_other_policy,
        wait,
        remaining,
        reset_after,
        paused_for,
        receipt,
    })
}

impl<'a> EncodedBatch<'a> {
    /// `record_key` holds the last batch's reply, which makes sending it again harmless.
    pub fn new(record_key: &'a [u8], calls: &'a [&'a Call]) -> Self {
        let mut batch = Self {
            source_calls: calls,
            keys: vec![record_key],
            key_indices: HashMap::with_capacity_and_hasher(calls.len(), Default::default()),
            policies: Vec::new(),
            calls: Vec::with_capacity(CALL_BYTES * (calls.len() + 2)),
        };
        for run in split_runs(calls) {
            if let [first, _, ..] = run {
                batch.push_member([RESERVE_RUN, 0], first, &first.members[0], sum_permits(run));
                batch.calls.extend(((CALL_BYTES * run.len()) as u16).to_le_bytes());
            }
            for call in run {
                for (index, member) in call.members.iter().enumerate() {
                    let header = [call.operation as u8, u8::from(index + 1 < call.members.len())];
                    batch.push_member(header, call, member, member.permits);
                }
            }
        }
        batch
    }

    fn intern_key(&mut self, key: &'a [u8]) -> u16 {
        *self.key_indices.entry(key).or_insert_with(|| {
            self.keys.push(key);
            self.keys.len() as u16
        })
    }

    /// `header` is the operation, and whether another member follows.
    fn push_member(&mut self, header: [u8; 2], call: &Call, member: &'a MemberCall, permits: u64) {
        let key_index = self.intern_key(&member.key);
        let legacy_index = member.legacy_key.as_deref().map_or(0, |key| self.intern_key(key));
        let policy_index =
            self.policies.iter().position(|policy| *policy == member.policy).unwrap_or_else(|| {
                self.policies.push(member.policy);
                self.policies.len() - 1
            });
        let indices = [key_index, legacy_index, policy_index as u16 + 1];
        self.calls.extend(header);
        self.calls.extend(indices.map(u16::to_le_bytes).as_flattened());
        push_numbers(&mut self.calls, &[permits as f64, call.duration as f64, call.lag as f64]);
        push_numbers(&mut self.calls, &member.debt);
        if matches!(call.operation, Operation::Refund | Operation::Charge) {
            push_numbers(&mut self.calls, &member.grant);
        }
    }

    /// With the script's source, the command also loads it on the keys' node.
    pub fn to_command(
        &self,
        sequence: u64,
        record_ttl_millis: u64,
        server_time: u64,
        has_source: bool,
    ) -> Cmd {
        let mut policies = Vec::new();
        self.policies.iter().for_each(|policy| policy.write_policy(&mut policies, server_time));
        let mut command =
            Cmd::with_capacity(self.keys.len() + 7, 64 * self.keys.len() + self.calls.len() + 256);
        let (name, script) =
            if has_source { ("EVAL", SOURCE) } else { ("EVALSHA", SCRIPT.get_hash()) };
        command.arg(name).arg(script).arg(self.keys.len()).arg(&self.keys);
        command.arg(sequence).arg(record_ttl_millis).arg(&policies[..]).arg(&self.calls[..]);
        command
    }

    /// A reply for each call, or `None` for one that met a key with foreign data.
    pub fn parse_replies(&self, bytes: &[u8], first_sequence: u64) -> Option<Vec<Option<Reply>>> {
        let (now, mut bytes) = bytes.split_first_chunk()?;
        let now = f64::from_le_bytes(*now) as u64;
        let mut replies = Vec::with_capacity(self.source_calls.len());
        for run in split_runs(self.source_calls) {
            let sum = if run.len() > 1 { Some(parse_member(&mut bytes)?) } else { None };
            let (run_start, mut earlier_permits) = (replies.len(), 0);
            let granted_sum = sum.filter(|sum| !sum.is_refused).map(|sum| (sum, sum_permits(run)));
            for call in run {
                let mut members = SmallVec::new();
                for member in &call.members {
                    let Some((sum, total_permits)) = granted_sum else {
                        members.push(parse_member(&mut bytes)?);
                        continue;
                    };
                    let receipt = sum.receipt - member.policy.get_receipt_cost(earlier_permits);
                    earlier_permits += member.permits;
                    let remaining = sum.remaining + (total_permits - earlier_permits);
                    members.push(MemberReply { was_lost: false, remaining, receipt, ..sum });
                }
                let sequence = first_sequence + replies.len() as u64;
                replies.push(Reply { now, sequence, members });
            }
            replies[run_start].members[0].was_lost |= sum.is_some_and(|sum| sum.was_lost);
        }
        // What is left lists the keys with foreign data.
        let is_foreign = |member: &MemberCall| {
            let mut indices = bytes.as_chunks().0.iter().map(|index| u16::from_le_bytes(*index));
            indices.any(|index| self.key_indices[&*member.key] == index)
        };
        let pairs = self.source_calls.iter().zip(replies);
        Some(
            pairs
                .map(|(call, reply)| (!call.members.iter().any(is_foreign)).then_some(reply))
                .collect(),
        )
    }
}
