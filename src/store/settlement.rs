//! Changes to a store other than grants, and how a grant finds its way back to its charge.
//!
//! A grant takes no lock and leaves no record, so it must carry what its settlement needs: whose
//! it is, and what has happened to the state since. Both come from the *settlement sequence*, a
//! counter in the [`Store`] that orders grants against the rare events that take the settlement lock.
//!
//! - **Stamp.** A decision loads the sequence before its swap, and `Grant::stamp` is the state's ID
//!   plus that number. IDs are far apart, so `stamp - id <= sequence` holds for a store's own grants
//!   only. The decision loads the sequence again after its swap. If the two differ, the grant raced
//!   an event, their order is unknown, and it gets `UNKNOWN_RECEIPT`, which restores least.
//! - **Refund.** One that lowers a bucket's word beneath later grants advances the sequence after
//!   its swap, and is recorded under the old number. So a grant with a higher number follows it, and
//!   any other may precede it. `algorithm/ledger.rs` turns those records into a bound.
//! - **Change of policy.** It advances the sequence before and after its migration. A lower number
//!   belongs to the old policy, a higher one to the new, and one in between to either.
//! - **Void grants.** When a state is replaced by one that would misread old receipts, as by a reset,
//!   a restore or another algorithm, the member's `min_sequence` rises past every grant so far, and those are
//!   not refunded. Only a reset also raises `reset_sequence`, below which overruns are not charged.
//! - **Untimed grants** carry a position in place of a time and a receipt. They skip the second load,
//!   so every later refund counts against them. After a migration they make it, to tell their policy.
//! - **Keys.** A key's ID is its table's plus its hash, tagged with its plan, and an inline key uses
//!   its shard's sequence. An entry starts from the shard's number, and the shard's passes the entry's
//!   when that is removed or demoted, so a key's numbers never go back. An inline key's `min_sequence` is
//!   in its slot's label, and the shard keeps its ledger and remembers its latest resets (`keyed/shard.rs`).

use core::cell::Cell;
use core::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::{
    LockMode, MAX_MEMBERS, PolicyLayout, ReadTime, STATE_TAG_BITS, Store, member::Context,
};
use crate::algorithm::{Refund, Reservation};
use crate::outcome::{Grant, UNKNOWN_RECEIPT, unpack_member_receipt};
use crate::state::Retired;
use crate::sync::mark_cold;

/// A `Charge` needs no permits to be available, and is an overrun of `grant` if there is one. Its
/// `uncharged` counts down for each member, so that a retry after an eviction charges the rest.
#[derive(Clone, Copy)]
pub enum Adjustment<'a> {
    Refund {
        grant: &'a Grant,
        permits: u64,
        lock_mode: LockMode,
    },
    Charge {
        grant: Option<&'a Grant>,
        uncharged: &'a [Cell<u64>; MAX_MEMBERS],
    },
    Pause {
        duration: u64,
    },
    #[cfg(feature = "std")]
    Follow {
        response: Option<(&'a Grant, crate::ServerStatus)>,
    },
    Reset,
}

impl<'a> Adjustment<'a> {
    pub fn refund_whole(grant: &'a Grant, lock_mode: LockMode) -> Self {
        Self::Refund { grant, permits: grant.get_permits(), lock_mode }
    }
}

impl Reservation {
    /// `is_ordered` tells whether the sequence was the same after the swap as before it.
    #[inline(always)]
    pub fn into_grant(mut self, stamp: u64, permits: u64, is_ordered: bool) -> Grant {
        if !is_ordered {
            mark_cold();
            self.receipt = UNKNOWN_RECEIPT;
        }
        Grant::new(stamp, self.due, self.delay, permits, self.receipt)
    }
}

impl<P: PolicyLayout> Store<P> {
    /// Returns whether any permits were restored.
    pub fn apply_adjustment(
        &self,
        adjustment: Adjustment,
        time: ReadTime,
    ) -> Result<bool, Retired> {
        let (mut is_restored, context) = (false, self.create_context(time, LockMode::Wait));
        match adjustment {
            Adjustment::Refund { grant, permits, lock_mode } => {
                let refund = |index| {
                    self.refund_member(index, grant, permits, Context { lock_mode, ..context })
                };
                is_restored = refund(0)?;
                // An eviction is not reported from here on: a retry would refund a member twice.
                (1..P::COUNT).for_each(|index| is_restored |= refund(index).unwrap_or(false));
                is_restored |=
                    self.record_server_charge(Some(grant), -i128::from(permits), lock_mode, time);
            }
            Adjustment::Charge { grant, uncharged } => {
                if grant.is_none_or(|grant| !self.is_void(grant)) {
                    let permits = uncharged[P::COUNT - 1].get();
                    // A grant of no permits has no time of its own.
                    let grant = grant.filter(|grant| grant.get_permits() > 0);
                    for (index, member) in self.iter_members().enumerate() {
                        let own_part = grant.and_then(|grant| self.unpack_grant(index, grant, 0));
                        member.add_charge(&uncharged[index], own_part, time)?;
                    }
                    self.record_server_charge(grant, permits.into(), LockMode::Wait, time);
                }
            }
            Adjustment::Pause { duration } => {
                let end = time().saturating_add(duration);
                // Under the first member's lock, so that an eviction sees the pause or precedes it.
                let pause = || self.extend_pause(end);
                self.get_first_member().run_locked(time, &pause)?;
            }
            #[cfg(feature = "std")]
            Adjustment::Follow { response } => self.follow_server(response, time)?,
            Adjustment::Reset => {
                self.server.forget_server();
                self.iter_members().try_for_each(|member| member.reset_state(context))?;
                self.void_grants(self.get_sequence());
                self.paused_until.store(0, Relaxed);
            }
        }
        Ok(is_restored)
    }

    pub fn extend_pause(&self, end: u64) {
        self.paused_until.fetch_max(end, AcqRel);
    }

    /// Ignores the overruns of grants from before a reset, which left the sequence at `sequence`.
    pub fn void_grants(&self, sequence: u64) {
        // Relaxed: an overrun that races the reset may or may not be charged.
        self.reset_sequence.fetch_max(sequence, Relaxed);
    }

    /// The grant of no permits. Its number is the lowest that no reset has voided so far.
    pub(super) fn create_empty_grant(&self) -> Grant {
        let stamp = self.get_state_id().wrapping_add(self.reset_sequence.load(Relaxed));
        Grant::new(stamp, 0, 0, 0, 0)
    }

    pub fn set_policy(&self, policy: &P, time: ReadTime) -> Result<(), Retired> {
        policy.store_policy(&self.members, self.create_context(time, LockMode::Wait))
    }

    #[cfg(all(feature = "serde", feature = "std"))]
    pub fn restore_member(
        &self,
        index: usize,
        restoration: super::Restoration,
        time: ReadTime,
    ) -> Result<(), Retired> {
        P::get_member(&self.members, index)
            .restore_member(restoration, self.create_context(time, LockMode::Wait))
    }

    pub(super) fn create_context<'a>(
        &'a self,
        time: ReadTime<'a>,
        lock_mode: LockMode,
    ) -> Context<'a> {
        Context { time, sequence: &self.sequence, lock_mode }
    }

    /// Whether `grant` is another state's, or from before a reset.
    pub(super) fn is_void(&self, grant: &Grant) -> bool {
        self.find_sequence(grant) < Some(self.reset_sequence.load(Relaxed))
    }

    /// The sequence number of `grant`, if this state made it.
    pub(super) fn find_sequence(&self, grant: &Grant) -> Option<u64> {
        let sequence = grant.stamp.wrapping_sub(self.get_state_id()) & u64::MAX >> STATE_TAG_BITS;
        (sequence <= self.get_sequence()).then_some(sequence)
    }

    #[inline(never)]
    pub(super) fn refund_member(
        &self,
        index: usize,
        grant: &Grant,
        returned_permits: u64,
        context: Context,
    ) -> Result<bool, Retired> {
        match self.unpack_grant(index, grant, returned_permits).filter(|_| returned_permits > 0) {
            Some(refund) => P::get_member(&self.members, index).refund_charge(refund, context),
            None => Ok(false),
        }
    }

    /// One member's part of `grant`, if this state made it.
    pub(super) fn unpack_grant(
        &self,
        index: usize,
        grant: &Grant,
        returned_permits: u64,
    ) -> Option<Refund> {
        let receipt = unpack_member_receipt(grant.get_receipt(), index, Self::RECEIPT_BITS);
        let reservation = Reservation { due: grant.due, delay: grant.delay, receipt };
        let (sequence, granted_permits) = (self.find_sequence(grant)?, grant.get_permits());
        Some(Refund { reservation, sequence, granted_permits, returned_permits })
    }
}
