//! The grants that a server's last status may not have counted.

use std::collections::VecDeque;

/// Past this many, the oldest grants are merged, which counts them as later than they were.
const MAX_LENGTH: usize = 4_096;

#[derive(Clone, Copy)]
struct LoggedGrant {
    sequence: u64,
    permits: u64,
    due: u64,
    /// What its own response has reported as remaining.
    remaining: Option<u64>,
}

/// The grants after the last status's, and those from one round trip before it, in order.
#[derive(Default)]
pub struct GrantLog(VecDeque<LoggedGrant>);

fn sum_permits<'a>(grants: impl Iterator<Item = &'a LoggedGrant>) -> u64 {
    grants.fold(0, |sum, grant| sum.saturating_add(grant.permits))
}

impl GrantLog {
    pub fn record_grant(&mut self, sequence: u64, permits: u64, due: u64) {
        if self.0.len() == MAX_LENGTH
            && let Some(oldest) = self.0.pop_front()
        {
            self.0[0].permits = self.0[0].permits.saturating_add(oldest.permits);
        }
        self.0.push_back(LoggedGrant { sequence, permits, due, remaining: None });
    }

    fn find_grant(&mut self, sequence: u64) -> Option<&mut LoggedGrant> {
        let index = self.0.binary_search_by_key(&sequence, |grant| grant.sequence).ok()?;
        self.0.get_mut(index)
    }

    /// Returns the change that it has made, which leaves no negative permits.
    pub fn change_permits(&mut self, sequence: u64, change: i128) -> i128 {
        let Some(grant) = self.find_grant(sequence) else { return 0 };
        let previous = i128::from(grant.permits);
        grant.permits = (previous + change).clamp(0, u64::MAX.into()) as u64;
        i128::from(grant.permits) - previous
    }

    pub fn record_response(&mut self, sequence: u64, remaining: u64) {
        self.find_grant(sequence).into_iter().for_each(|grant| grant.remaining = Some(remaining));
    }

    /// Drops the grants that were too early for the one with this number to overtake.
    pub fn drop_early_grants(&mut self, sequence: u64, now: u64) {
        let Some(due) = self.find_grant(sequence).map(|grant| grant.due) else { return };
        let earliest = due.saturating_sub(now.saturating_sub(due));
        // A reservation's due time can be later than those of the grants after it.
        self.0.retain(|grant| {
            grant.sequence >= sequence || grant.due >= earliest && grant.permits > 0
        });
    }

    pub fn count_permits(&self) -> u64 {
        sum_permits(self.0.iter())
    }

    pub fn count_unanswered(&self) -> u64 {
        sum_permits(self.0.iter().filter(|grant| grant.remaining.is_none()))
    }

    /// The permits and the due time of each grant with a higher number.
    pub fn iter_later_grants(&self, sequence: u64) -> impl Iterator<Item = (u64, u64)> {
        let start = self.0.partition_point(|grant| grant.sequence <= sequence);
        self.0.range(start..).map(|grant| (grant.permits, grant.due))
    }

    /// The permits of earlier grants whose requests may have reached the server after the one that left
    /// `remaining`.
    pub fn count_overtaken(&self, sequence: u64, remaining: u64) -> u64 {
        let earlier = self.0.iter().take_while(|grant| grant.sequence < sequence);
        sum_permits(earlier.filter(|grant| grant.remaining.is_none_or(|own| own < remaining)))
    }

    #[cfg(feature = "keyed")]
    pub fn get_heap_bytes(&self) -> usize {
        self.0.capacity() * size_of::<LoggedGrant>()
    }
}
