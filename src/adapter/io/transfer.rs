//! Divides one direction of a transfer into chunks that every member of its limit can grant.
//!
//! Transfers that wait take *turns* of equal length, each under one ticket. So one with a small buffer
//! moves several chunks in its turn, and gets as many bytes as the others.

use crate::algorithm::{Burst, BurstKind, Request};
use crate::limiter::limit::Limit;
use crate::limiter::waiting::try_bypass_queue;
use crate::outcome::{Grant, NEVER};
use crate::wait::entries::{WaitRequest, WaiterKind, create_ticket};

/// A transfer that waits moves about this many nanoseconds of the rate at once.
const CHUNK_NANOS: u64 = 10_000_000;

/// A whole burst is shared out in this many turns.
const TURNS_PER_BURST: u64 = 64;

/// The lengths that suit a limit as it is now.
#[derive(Clone, Copy)]
struct Lengths {
    /// What is there, or else what to wait for.
    chunk: u64,
    turn: u64,
    /// The bytes between two yields.
    run: u64,
}

fn compute_lengths(limit: &dyn Limit) -> Lengths {
    let mut lengths = Lengths { chunk: u64::MAX, turn: u64::MAX, run: u64::MAX };
    for burst in limit.get_bursts().into_iter().flatten() {
        let (Burst { kind, status, .. }, earned) = (burst, burst.get_earned_permits(CHUNK_NANOS));
        let max_awaited = match kind {
            // What is earned while the timer is late must fit too.
            BurstKind::Bucket => status.limit / 2,
            // A waiter may find less than its chunk at the end of a window.
            BurstKind::Window => status.limit / TURNS_PER_BURST,
            BurstKind::Pacer => u64::MAX,
        };
        let awaited = earned.min(max_awaited).max(1);
        let share = status.limit / TURNS_PER_BURST;
        lengths.chunk = lengths.chunk.min(match (kind, status.remaining) {
            (BurstKind::Window, remaining @ 1..) => remaining,
            (_, remaining) => remaining.max(awaited),
        });
        lengths.turn = lengths.turn.min(awaited.max(status.remaining.min(share)));
        lengths.run = lengths.run.min(earned.max(share));
    }
    lengths
}

#[derive(Default)]
pub struct Transfer {
    ticket: Option<u64>,
    /// What is left of the turn, or 0 between turns.
    turn_bytes: u64,
    /// What it may move before it next yields or waits.
    run_bytes: u64,
    /// Counts down from each wait, by one for each yield. At 0 it has the limit to itself.
    contended_run_count: u64,
}

impl Transfer {
    /// The permits for all of `length`, if they are there and no other transfer has a right to them.
    pub fn try_reserve_all(&self, limit: &dyn Limit, length: usize) -> Option<Grant> {
        (self.contended_run_count == 0 || length == 0)
            .then(|| try_bypass_queue(limit, Request::divisible(length as u64)))?
    }

    /// Whether to let other transfers run first. After a wait, a window frees many permits at once,
    /// and they would otherwise go to whichever runs first.
    pub fn take_yield(&mut self, limit: &dyn Limit) -> bool {
        let must_yield = self.contended_run_count > 0 && self.run_bytes == 0;
        if must_yield {
            self.contended_run_count -= 1;
            self.run_bytes = compute_lengths(limit).run.max(1);
        }
        must_yield
    }

    /// How many bytes of a buffer of `length` to move next.
    pub fn get_chunk_length(&self, limit: &dyn Limit, length: usize) -> usize {
        let Lengths { chunk, turn, .. } = compute_lengths(limit);
        let max_length = match self.turn_bytes {
            0 if self.contended_run_count == 0 && !limit.has_waiters() => chunk,
            0 => chunk.min(turn),
            turn_bytes => chunk.min(turn).min(turn_bytes),
        };
        max_length.min(length as u64) as usize
    }

    /// How many of the permits that it waited for to use, since the rate may have been lowered meanwhile.
    pub fn get_usable_length(limit: &dyn Limit, grant: &Grant) -> usize {
        let is_pacer = |burst: &Burst| burst.kind == BurstKind::Pacer;
        let pacers = limit.get_bursts().into_iter().flatten().filter(is_pacer);
        let get_max = |burst: Burst| burst.get_earned_permits(CHUNK_NANOS).max(burst.status.limit);
        pacers.map(get_max).fold(grant.get_permits(), u64::min) as usize
    }

    pub fn create_request(&mut self, limit: &dyn Limit, length: usize, slack: u64) -> WaitRequest {
        let Lengths { turn, run, .. } = compute_lengths(limit);
        if self.turn_bytes == 0 {
            (self.turn_bytes, self.ticket) = (turn, None);
        }
        (self.run_bytes, self.contended_run_count) = (run.max(turn), 2 * TURNS_PER_BURST);
        let (ticket, permits) = (*self.ticket.get_or_insert_with(create_ticket), length as u64);
        let kind = WaiterKind::Transfer { keeps_turn: permits < self.turn_bytes };
        WaitRequest { kind, ..WaitRequest::new(limit, ticket, permits, NEVER, slack) }
    }

    pub fn record_bytes(&mut self, byte_count: usize) {
        self.turn_bytes = self.turn_bytes.saturating_sub(byte_count as u64);
        self.run_bytes = self.run_bytes.saturating_sub(byte_count as u64);
    }
}
