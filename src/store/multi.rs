//! All-or-nothing charging of several limits: probe, choose one due time, commit, roll back.
//!
//! A request that any limit refuses at the probe writes nothing. If a racing caller empties a later
//! limit between the probe and the commit, the earlier ones are rolled back and the request starts
//! again. So it never grants too much, though a third caller can be refused before the rollback.

use crate::outcome::{Denied, NEVER};

/// When one limit could serve its part of a request.
#[derive(Clone, Copy)]
pub struct Probe {
    /// From the limit's own reading of its clock. `NEVER` if the request cannot fit.
    pub wait: u64,
    /// Whether the limit's bounded queue, if it has one, has room.
    pub is_admitted: bool,
}

impl Probe {
    pub const READY: Self = Self { wait: 0, is_admitted: true };

    #[inline]
    pub fn new(ready_time: crate::algorithm::ReadyTime, now: u64) -> Self {
        let wait = ready_time.check_wait(now, NEVER).unwrap_or_else(|denied| denied.wait);
        Self { wait, is_admitted: ready_time.admitted_at <= now }
    }
}

/// The limits that one request is charged to.
pub trait Participants {
    type Error;

    fn get_count(&self) -> usize;

    /// Called before the probes of each round.
    #[inline(always)]
    fn start_round(&mut self) -> Result<(), Self::Error> {
        Ok(())
    }

    fn probe_request(&mut self, index: usize) -> Probe;

    /// Charges permits that fall due `wait` after the probe's reading.
    fn commit_request(
        &mut self,
        index: usize,
        wait: u64,
    ) -> Result<Result<(), Denied>, Self::Error>;

    /// Inline it: a call that takes `self` would keep the whole request in memory.
    fn roll_back_request(&mut self, index: usize);
}

/// The common wait, or the refusal with the index of the limit whose wait is longest.
pub type JointDecision = Result<u64, (usize, Denied)>;

#[inline(always)]
pub fn reserve_all<P: Participants>(
    participants: &mut P,
    max_wait: u64,
) -> Result<JointDecision, P::Error> {
    'round: loop {
        participants.start_round()?;
        let (mut slowest_index, mut wait, mut is_admitted) = (0, 0, true);
        for index in 0..participants.get_count() {
            let probe = participants.probe_request(index);
            if probe.wait > wait {
                (slowest_index, wait) = (index, probe.wait);
            }
            is_admitted &= probe.is_admitted;
        }
        if wait == NEVER || wait > max_wait || !is_admitted {
            return Ok(Err((slowest_index, Denied { wait })));
        }
        for index in 0..participants.get_count() {
            let result = participants.commit_request(index, wait);
            if matches!(result, Ok(Ok(()))) {
                continue;
            }
            for earlier_index in (0..index).rev() {
                participants.roll_back_request(earlier_index);
            }
            match result? {
                // Another probe would not show this, and the loop would not end.
                Err(Denied::FOREVER) => return Ok(Err((index, Denied::FOREVER))),
                _ => continue 'round,
            }
        }
        return Ok(Ok(wait));
    }
}
