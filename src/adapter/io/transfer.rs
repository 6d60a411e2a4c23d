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

/// The same on Redis, where each chunk takes a round trip.
const REMOTE_CHUNK_NANOS: u64 = 100_000_000;

/// A whole burst is shared out in this many turns.
const TURNS_PER_BURST: u64 = 64;

/// A transfer that shares its limit moves one run in this time, which is at least ten times the rate.
pub const RUN_NANOS: u64 = CHUNK_NANOS / 10;

/// The lengths that suit a limit as it is now.
#[derive(Clone, Copy)]
struct Lengths {
    /// What is there, or else what to wait for.
    chunk: u64,
    turn: u64,
    /// The bytes between two yields.
    run: u64,
    /// What the slowest pacer earns for one chunk.
    paced: u64,
}

fn compute_lengths(limit: &dyn Limit) -> Lengths {
    let mut lengths = Lengths { chunk: u64::MAX, turn: u64::MAX, run: u64::MAX, paced: u64::MAX };
    let chunk_nanos = if limit.is_remote() { REMOTE_CHUNK_NANOS } else { CHUNK_NANOS };
    for burst in limit.get_bursts().into_iter().flatten() {
        let (Burst { kind, status, .. }, earned) = (burst, burst.get_earned_permits(chunk_nanos));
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
        if kind == BurstKind::Pacer {
            lengths.paced = lengths.paced.min(awaited);
        }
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
    /// Counts down from each wait beside others, by one for each wait alone.
    shared_wait_count: u64,
    next_run_at: u64,
    /// [`Lengths::paced`] when the last chunk was chosen.
    paced_length: u64,
}

impl Transfer {
    /// The permits for all of `length`, if they are there and no other transfer has a right to them.
    pub fn try_reserve_all(&self, limit: &dyn Limit, length: usize) -> Option<Grant> {
        (self.contended_run_count == 0 || length == 0)
            .then(|| try_bypass_queue(limit, Request::divisible(length as u64)))?
    }

    /// The time until which to let other transfers run, if a run has ended. After a wait, a window frees
    /// many permits at once, and they would otherwise go to the fastest transfer.
    pub fn end_run(&mut self, limit: &dyn Limit) -> Option<u64> {
        if self.contended_run_count == 0 || self.run_bytes > 0 {
            return None;
        }
        self.contended_run_count -= 1;
        self.run_bytes = compute_lengths(limit).run.max(1);
        self.next_run_at += RUN_NANOS;
        (self.shared_wait_count > 0).then_some(self.next_run_at)
    }

    pub fn record_wait(&mut self, limit: &dyn Limit) {
        let was_shared =
            self.ticket.is_some_and(|ticket| limit.open_queue().was_shared_since(ticket));
        // The others may have been between two runs.
        self.shared_wait_count =
            if was_shared { TURNS_PER_BURST } else { self.shared_wait_count.saturating_sub(1) };
        self.next_run_at = limit.read_time();
    }

    /// How many bytes of a buffer of `length` to move next.
    pub fn choose_chunk_length(&mut self, limit: &dyn Limit, length: usize) -> usize {
        let Lengths { chunk, turn, paced, .. } = compute_lengths(limit);
        self.paced_length = paced;
        let max_length = match self.turn_bytes {
            0 if self.contended_run_count == 0 && !limit.has_waiters() => chunk,
            0 => chunk.min(turn),
            turn_bytes => chunk.min(turn).min(turn_bytes),
        };
        let run_bytes = if self.contended_run_count > 0 && self.run_bytes > 0 {
            self.run_bytes
        } else {
            u64::MAX
        };
        max_length.min(run_bytes).min(length as u64) as usize
    }

    /// How much of a chunk to move at once. A pacer whose rate has been lowered would grant all of it.
    pub fn limit_length(&self, limit: &dyn Limit, length: usize) -> usize {
        match compute_lengths(limit).paced {
            paced if paced < self.paced_length => paced.min(length as u64) as usize,
            _ => length,
        }
    }

    pub fn create_request(&mut self, limit: &dyn Limit, length: usize, slack: u64) -> WaitRequest {
        let Lengths { turn, run, .. } = compute_lengths(limit);
        if self.turn_bytes == 0 {
            (self.turn_bytes, self.run_bytes, self.ticket) = (turn, run.max(turn), None);
        }
        // The policy may have changed since the turn began.
        (self.turn_bytes, self.run_bytes) =
            (self.turn_bytes.min(turn), self.run_bytes.min(run.max(turn)));
        self.contended_run_count = 2 * TURNS_PER_BURST;
        let (ticket, permits) = (*self.ticket.get_or_insert_with(create_ticket), length as u64);
        let kind = WaiterKind::Transfer { keeps_turn: permits < self.turn_bytes };
        WaitRequest { kind, ..WaitRequest::new(limit, ticket, permits, NEVER, slack) }
    }

    pub fn record_bytes(&mut self, byte_count: usize) {
        self.turn_bytes = self.turn_bytes.saturating_sub(byte_count as u64);
        self.run_bytes = self.run_bytes.saturating_sub(byte_count as u64);
    }
}
