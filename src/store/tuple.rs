//! A request to a tuple: members that share a clock, and are charged by [`reserve_all`].

use super::multi::{Commitments, Participants, reserve_all};
use super::{Attempt, LockMode, PolicyLayout, Probe, Store};
use crate::algorithm::{Decision, Request, Reservation};
use crate::outcome::RECEIPT_BITS;
use crate::state::Retired;

struct TupleRequest<'a, P: PolicyLayout, T> {
    store: &'a Store<P>,
    request: Request,
    time: T,
    /// The settlement sequence number and the time at the last probe.
    sequence: u64,
    now: u64,
    reservation: Reservation,
}

impl<P: PolicyLayout, T: Fn() -> u64 + Copy> Participants for TupleRequest<'_, P, T> {
    #[inline(always)]
    fn probe_request(&mut self) -> Result<Probe, Retired> {
        let sequence = self.store.get_sequence();
        let probe = self.store.probe_request(&self.request, false, self.time)?;
        (self.sequence, self.now, self.reservation.receipt) = (sequence, probe.now, 0);
        Ok(probe)
    }
}

impl<P: PolicyLayout, T: Fn() -> u64 + Copy> Commitments for TupleRequest<'_, P, T> {
    type Error = Retired;

    #[inline(always)]
    fn commit_request(&mut self, index: usize, wait: u64) -> Result<Decision<()>, Retired> {
        let (members, now, time) = (&self.store.members, self.now, self.time);
        let attempt = match self.request.delay_by(now, wait).is_immediate() {
            true => P::attempt_request(members, index, self.request.permits, false, move || now),
            false => Attempt::NeedsSlowPath,
        };
        let decision = match attempt {
            Attempt::Granted(reservation) => Ok(reservation),
            Attempt::Refused(denied) => Err(denied),
            _ => P::get_member(members, index)
                .try_reserve(&self.request.delay_by(now, wait), &{ time })?,
        };
        Ok(decision.map(|Reservation { receipt, .. }| {
            let bits = Store::<P>::RECEIPT_BITS;
            let receipt = receipt >> (RECEIPT_BITS - bits) << (bits * index as u32);
            let receipt = self.reservation.receipt | receipt;
            self.reservation = Reservation { due: self.now + wait, delay: wait, receipt };
        }))
    }

    #[inline(always)]
    fn roll_back_request(&mut self, index: usize) {
        let Self { store, request: Request { permits, .. }, time, sequence, .. } = *self;
        let grant = store.create_grant(self.reservation, permits, sequence);
        let _evicted = store.refund_member(
            index,
            &grant,
            permits,
            store.create_context(&time, LockMode::Bounded),
        );
    }
}

#[inline(always)]
pub(super) fn reserve_members<P: PolicyLayout>(
    store: &Store<P>,
    request: Request,
    time: impl Fn() -> u64 + Copy,
) -> Result<Decision, Retired> {
    let reservation = Reservation { due: 0, delay: 0, receipt: 0 };
    let mut tuple = TupleRequest { store, request, time, sequence: 0, now: 0, reservation };
    Ok(reserve_all(&mut tuple, P::COUNT, request.max_wait)?.map(|()| tuple.reservation))
}
