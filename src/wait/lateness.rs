//! Makes up for a timer that wakes late, so that it does not lower the rate.
//!
//! After a late wake-up, the next reservations are made as of the time that the last one was due.
//! They then fall due as they would have with a perfect timer, so the long-run rate is never
//! exceeded, and their callers proceed in a group.

/// Lateness above this is a stall, whatever the timer.
pub const MAX_LATENESS: u64 = 50_000_000;

pub(super) struct Lateness {
    /// The lateness that the timer has declared.
    pub slack: u64,
    /// A decaying maximum of the lateness measured.
    estimate: u64,
    /// When the last grant was due, if it was released late and made its caller wait.
    catch_up_from: Option<u64>,
}

impl Lateness {
    pub const fn new() -> Self {
        Self { slack: 0, estimate: 0, catch_up_from: None }
    }

    /// The most lateness that is made up for.
    pub fn get_allowance(&self) -> u64 {
        self.get_measured_allowance().max(self.slack)
    }

    pub fn get_measured_allowance(&self) -> u64 {
        (2 * self.estimate).min(MAX_LATENESS)
    }

    /// The earlier time as of which the next reservation is made.
    pub fn get_catch_up_time(&mut self, now: u64) -> Option<u64> {
        let allowance = self.get_allowance();
        self.catch_up_from.take_if(|due| now.saturating_sub(*due) > allowance);
        self.catch_up_from
    }

    pub fn is_catching_up(&self) -> bool {
        self.catch_up_from.is_some()
    }

    /// Returns whether it was catching up.
    pub fn stop_catching_up(&mut self) -> bool {
        self.catch_up_from.take().is_some()
    }

    /// Records a release at `now`. `was_delayed` is whether a limit made the grant wait, and
    /// `timer_lateness` how late a timer woke for it, if one did.
    pub fn record_release(
        &mut self,
        due: u64,
        now: u64,
        was_delayed: bool,
        timer_lateness: Option<u64>,
    ) {
        let is_compensated = was_delayed && (1..=self.get_allowance()).contains(&(now - due));
        self.catch_up_from = is_compensated.then_some(due);
        if let Some(lateness @ ..=MAX_LATENESS) = timer_lateness {
            self.estimate = lateness.max(self.estimate - self.estimate / 8);
        }
    }
}
