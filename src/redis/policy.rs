//! A policy in the terms of the script, whatever its type.

use std::sync::Arc;

use smallvec::SmallVec;

use super::keys::RateKeys;
use super::prefetch::PrefetchLimits;
use super::script::ScriptPolicy;
use crate::algorithm::{Algorithm, Debt};
use crate::error::Checked;
use crate::outcome::RECEIPT_BITS;
use crate::policy::{AnyPolicy, Policy, list_members};

pub struct RemoteMember {
    pub policy: AnyPolicy,
    pub script: ScriptPolicy,
    /// What `remaining` is when the member is unused, and the largest request.
    pub limit: u64,
    pub max_permits: u64,
}

impl RemoteMember {
    /// The debt of a state with this status. `reset_after` is in nanoseconds.
    pub fn compute_debt(&self, remaining: u64, reset_after: u64, now: u64) -> Debt {
        let permits = match self.policy.0.as_gcra() {
            Some(gcra) => (u128::from(reset_after) * u128::from(gcra.rate.count))
                .div_ceil(gcra.rate.period.into()) as u64,
            None => self.limit.saturating_sub(remaining),
        };
        Debt { permits, repaid_at: now.saturating_add(reset_after) }
    }

    /// What is left at `now`, if nobody has taken any since there was this debt.
    pub fn estimate_remaining(&self, debt: Debt, now: u64) -> u64 {
        let time_left @ 1.. = debt.repaid_at.saturating_sub(now) else { return self.limit };
        self.limit.saturating_sub(debt.permits.min(self.compute_debt(0, time_left, now).permits))
    }
}

pub struct RemotePolicy {
    pub members: Vec<RemoteMember>,
    pub keys: RateKeys,
    pub(super) prefetch_limits: Checked<PrefetchLimits>,
}

impl RemotePolicy {
    pub fn with_keys<P: Policy>(policy: P, keys: RateKeys) -> Checked<Arc<Self>> {
        let create_member = |policy: AnyPolicy| {
            let (limit, max_permits) = match policy.0.as_gcra() {
                Some(gcra) => (gcra.compute_status(0, 0).limit, gcra.get_max_permits()),
                None => (policy.get_rate().count, policy.get_rate().count),
            };
            Ok(RemoteMember { policy, script: ScriptPolicy::new(&policy)?, limit, max_permits })
        };
        let members: Vec<_> = list_members(policy).map(create_member).collect::<Checked<_>>()?;
        Ok(Arc::new(Self { prefetch_limits: PrefetchLimits::new(&members), members, keys }))
    }

    pub fn check_prefetch(&self) -> Checked<()> {
        self.prefetch_limits.map(drop)
    }

    pub fn list_policies(&self) -> SmallVec<[AnyPolicy; 1]> {
        self.members.iter().map(|member| member.policy).collect()
    }

    /// Whether the script can convert either policy's stored state to the other.
    pub fn has_same_kinds(&self, other: &Self) -> bool {
        let get_kind = |member: &RemoteMember| member.script.kind;
        self.members.iter().map(get_kind).eq(other.members.iter().map(get_kind))
    }

    #[inline]
    pub fn is_same_as(&self, other: &Self) -> bool {
        let get_script = |member: &RemoteMember| member.script;
        std::ptr::eq(self, other)
            || self.members.iter().map(get_script).eq(other.members.iter().map(get_script))
    }

    #[inline]
    pub fn can_ever_grant(&self, permits: u64) -> bool {
        self.members.iter().all(|member| permits <= member.max_permits)
    }

    pub fn get_receipt_bits(&self) -> u32 {
        RECEIPT_BITS / self.members.len() as u32
    }
}
