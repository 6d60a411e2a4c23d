use super::MAX_SERVER_DELAY;
use crate::algorithm::rescale_amount;

/// The permits that the server will grant, as far as is known.
#[derive(Clone, Copy, Default)]
pub struct Allowance {
    /// As of `updated_at`. Grants in flight can make it negative.
    pub permits: i128,
    pub updated_at: u64,
    /// For a server's bucket, it moves with each grant.
    pub reset_at: u64,
    /// A bucket earns this many permits in this many nanoseconds.
    pub refill: Option<(u64, u64)>,
    /// What waiters may take from `reset_at` to `renewal_end`, unless a new status arrives.
    pub renewed_permits: i128,
    pub renewal_end: u64,
}

impl Allowance {
    pub fn get_remaining(&self, now: u64) -> u64 {
        let earn = |(permits, duration)| {
            rescale_amount(now.saturating_sub(self.updated_at), duration, permits)
        };
        (self.permits + i128::from(self.refill.map_or(0, earn))).clamp(0, u64::MAX.into()) as u64
    }

    pub fn get_ready_time(&self, permits: u64) -> u64 {
        let missing = (i128::from(permits) - self.permits).clamp(0, u64::MAX.into()) as u64;
        match (missing, self.refill) {
            (0, _) => 0,
            (_, None) => self.reset_at,
            (_, Some((permits, duration))) => {
                let wait = (u128::from(missing) * u128::from(duration)).div_ceil(permits.into());
                (u128::from(self.updated_at) + wait).min(self.reset_at.into()) as u64
            }
        }
    }

    /// Negative `permits` are a refund.
    pub fn add_charge(&mut self, permits: i128, due: u64) {
        if due >= self.reset_at {
            self.renewed_permits -= permits;
            return;
        }
        self.permits -= permits;
        if let Some((earned, duration)) = self.refill {
            let shift = permits.saturating_mul(duration.into()) / i128::from(earned);
            let latest = i128::from(due.saturating_add(MAX_SERVER_DELAY));
            self.reset_at = i128::from(self.reset_at).saturating_add(shift).clamp(0, latest) as u64;
        }
    }
}
