//! Reserves a request's charges in process, all or none, with one lookup of each key.
//!
//! The *leading* charge is committed first, and a refusal writes nothing, so it needs no probe. Each other charge
//! keeps the slot that its probe has found until its commit.

use std::convert::Infallible;

use super::charge::{Charge, ChargesDecision, Tightest, keep_tightest};
use crate::AnyPolicy;
use crate::algorithm::{Decision, QuotaStatus, Request};
use crate::http::state::rates::{LocalStore, Table};
use crate::keyed::KeySlot;
use crate::limiter::limit::Limit;
use crate::outcome::{Grant, NEVER};
use crate::store::multi::{Commitments, Participants, Probe, reserve_all};
use crate::store::{Adjustment, LockMode};

/// The key of any later charge is looked up again.
const MAX_KEPT_SLOTS: usize = 8;

type Slot<'a> = Option<KeySlot<'a, u128, AnyPolicy>>;

impl<'a> Charge<'a> {
    /// Keeps the grant. If `needs_status` is set, `observe` gets the status that it left. Each arm passes
    /// these on itself, since a copy of a result that they share would stall on its narrow stores.
    #[inline(always)]
    fn try_acquire_local(
        &mut self,
        slot: Slot<'a>,
        needs_status: bool,
        observe: impl FnOnce(QuotaStatus),
    ) -> Decision<()> {
        let (permits, key) = (self.permits, self.key.local);
        let as_of = Some(self.probed_at).filter(|time| *time != NEVER);
        let observe = needs_status.then_some(observe);
        match self.open_local_store() {
            LocalStore::Global(limiter) => {
                self.grant = limiter.try_acquire_now(permits, as_of)?;
                if let Some(observe) = observe {
                    observe(limiter.get_quota());
                }
            }
            LocalStore::Keyed(table) if self.member.is_own => {
                self.grant = table
                    .select_key(&key)
                    .try_acquire_with_status(slot, permits, as_of, observe)?;
            }
            LocalStore::Keyed(table) => {
                let mut status = None;
                let keep_status = needs_status.then_some(&mut status);
                self.grant = try_acquire_under_plan(
                    (table, key, slot),
                    &self.member.policy,
                    permits,
                    as_of,
                    keep_status,
                )?;
                if let Some((observe, status)) = observe.zip(status) {
                    observe(status);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn probe_local(&self, max_wait: u64) -> (Probe, Slot<'a>) {
        match self.open_local_store() {
            LocalStore::Global(limiter) => (limiter.probe_request(self.permits, max_wait), None),
            LocalStore::Keyed(table) => {
                let handle = table.select_key(&self.key.local);
                let handle = if self.member.is_own {
                    handle
                } else {
                    handle.with_policy(self.member.policy)
                };
                handle.probe_and_keep_slot(table, self.permits, max_wait)
            }
        }
    }
}

/// Out of line, so that a rule's own policy needs no handle in memory.
#[inline(never)]
fn try_acquire_under_plan(
    (table, key, slot): (&Table, u128, Slot<'_>),
    policy: &AnyPolicy,
    permits: u64,
    as_of: Option<u64>,
    status: Option<&mut Option<QuotaStatus>>,
) -> Decision<Grant> {
    let observe = status.map(|status| |observed| *status = Some(observed));
    table
        .select_key(&key)
        .with_policy(*policy)
        .try_acquire_with_status(slot, permits, as_of, observe)
}

struct LocalRequest<'a, 'b> {
    charges: &'a mut [Charge<'b>],
    /// By the charges' indices.
    slots: &'a mut [Slot<'b>],
    leading_index: usize,
    leading_wait: Option<u64>,
    max_wait: u64,
    needs_status: bool,
    tightest: Tightest,
    blocking_index: usize,
}

impl LocalRequest<'_, '_> {
    /// The index of the charge that is committed at this position.
    #[inline(always)]
    fn find_index(&self, position: usize) -> usize {
        if position == 0 {
            self.leading_index
        } else {
            position - usize::from(position <= self.leading_index)
        }
    }

    #[inline(always)]
    fn probe_charge(&mut self, position: usize, joint: &mut Probe) {
        let index = self.find_index(position);
        let charge = &mut self.charges[index];
        if charge.permits > 0 {
            let (probe, slot) = charge.probe_local(self.max_wait);
            if let Some(kept) = self.slots.get_mut(index) {
                *kept = slot;
            }
            charge.probed_at = probe.now;
            joint.is_admitted &= probe.is_admitted;
            if probe.wait > joint.wait || probe.wait == joint.wait && index < self.blocking_index {
                (self.blocking_index, joint.wait) = (index, probe.wait);
            }
        }
    }
}

impl Participants for LocalRequest<'_, '_> {
    #[inline(always)]
    fn probe_request(&mut self) -> Result<Probe, Infallible> {
        let mut joint = Probe::ready(NEVER);
        let leading_wait = self.leading_wait.take();
        if let Some(wait) = leading_wait {
            (self.blocking_index, joint.wait, joint.is_admitted) =
                (self.leading_index, wait, false);
        }
        for position in 1..self.charges.len() {
            self.probe_charge(position, &mut joint);
        }
        // The leading charge's wait matters once any must wait, unless its refusal has shown it.
        if leading_wait.is_none() && (joint.wait, self.max_wait) != (0, 0) {
            self.probe_charge(0, &mut joint);
        }
        self.tightest = None;
        Ok(joint)
    }
}

impl Commitments for LocalRequest<'_, '_> {
    type Error = Infallible;

    #[inline(always)]
    fn commit_request(&mut self, position: usize, wait: u64) -> Result<Decision<()>, Infallible> {
        let index = self.find_index(position);
        let charge = &mut self.charges[index];
        self.blocking_index = index;
        let decision = match wait {
            0 => charge.try_acquire_local(
                self.slots.get_mut(index).and_then(Option::take),
                self.needs_status,
                #[inline(always)]
                |status| keep_tightest(&mut self.tightest, index, status),
            ),
            _ => crate::sync::run_cold(|| {
                let now = Some(charge.probed_at).filter(|time| *time != NEVER);
                let now = now.unwrap_or_else(|| charge.select_store(true).as_limit().read_time());
                let request = Request::new(charge.permits, 0).delay_by(now, wait);
                let grant = charge.select_store(true).as_limit().try_reserve(request);
                grant.map(|grant| charge.grant = grant)
            }),
        };
        if let Err(denied) = decision {
            self.leading_wait = (position == 0 && self.max_wait == 0).then_some(denied.wait);
        }
        Ok(decision)
    }

    #[inline(always)]
    fn roll_back_request(&mut self, position: usize) {
        let charge = &self.charges[self.find_index(position)];
        let refund = Adjustment::refund_whole(&charge.grant, LockMode::Bounded);
        charge.select_store(true).as_limit().adjust_limit(refund);
    }
}

#[inline(always)]
fn reserve_from<'a>(
    charges: &mut [Charge<'a>],
    slots: &mut [Slot<'a>],
    leading_index: usize,
    max_wait: u64,
    needs_status: bool,
) -> ChargesDecision {
    let count = charges.len();
    let mut request = LocalRequest {
        charges,
        slots,
        leading_index,
        leading_wait: None,
        max_wait,
        needs_status,
        tightest: None,
        blocking_index: 0,
    };
    let Ok(decision) = reserve_all(&mut request, count, max_wait);
    decision.map(|()| request.tightest).map_err(|denied| (request.blocking_index, denied))
}

/// As [`reserve_locally`], with a count and a `max_wait` of 0 that the compiler knows.
#[inline(always)]
pub fn reserve_single(charges: &mut [Charge<'_>; 1], needs_status: bool) -> ChargesDecision {
    reserve_from(charges, &mut [], 0, 0, needs_status)
}

/// Charges all or none, with permits that fall due within `max_wait`.
#[inline(never)]
pub fn reserve_locally(
    charges: &mut [Charge<'_>],
    max_wait: u64,
    needs_status: bool,
) -> ChargesDecision {
    // A global limit has no key to look up.
    let leading_index = charges.iter().position(|charge| !charge.rule.state.is_global).unwrap_or(0);
    reserve_from(
        charges,
        &mut [const { None }; MAX_KEPT_SLOTS],
        leading_index,
        max_wait,
        needs_status,
    )
}
