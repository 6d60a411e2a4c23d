//! The policies that callers have supplied, so that a slot or a grant can name one by its index.

use std::sync::OnceLock;

use crate::store::STATE_TAG_BITS;

/// Which policy a key has: one of the constants, or a listed one.
pub type Plan = u32;

pub const DEFAULT_PLAN: Plan = 0;

/// A supplied policy that the list had no room for.
pub const UNLISTED_PLAN: Plan = 1 << STATE_TAG_BITS;

/// A policy that was set. Neither a default nor a supplied one replaces it.
pub const PINNED_PLAN: Plan = 2 * UNLISTED_PLAN;

/// The first policies that were supplied. None is ever removed.
pub struct PlanList<P>(OnceLock<Box<[OnceLock<P>; UNLISTED_PLAN as usize - 1]>>);

impl<P: Copy + PartialEq> PlanList<P> {
    pub fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline(always)]
    pub fn get_policy(&self, plan: Plan) -> Option<&P> {
        self.0.get()?.get((plan as usize).wrapping_sub(1))?.get()
    }

    pub fn intern_policy(&self, policy: &P) -> Plan {
        let cells = self.0.get_or_init(|| Box::new(std::array::from_fn(|_| OnceLock::new())));
        let index = cells.iter().position(|cell| cell.get_or_init(|| *policy) == policy);
        index.map_or(UNLISTED_PLAN, |index| index as Plan + 1)
    }
}

/// The ID of a key's state under `plan`, which its grants then carry.
#[inline(always)]
pub fn tag_state_id(state_id: u64, plan: Plan) -> u64 {
    state_id.wrapping_add(u64::from(plan) << (u64::BITS - STATE_TAG_BITS))
}

/// The plan that a grant with this stamp was made under, if that is listed.
pub fn get_stamp_plan(state_id: u64, stamp: u64) -> Plan {
    (stamp.wrapping_sub(state_id) >> (u64::BITS - STATE_TAG_BITS)) as Plan
}
