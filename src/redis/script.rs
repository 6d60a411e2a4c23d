//! What is sent to the script, and what comes back. Times on the server are microseconds.

use std::sync::{Arc, LazyLock};

use smallvec::SmallVec;

use crate::AnyPolicy;
use crate::algorithm::any::AnyAlgorithm;
use crate::algorithm::gcra::BucketKind;
use crate::error::Checked;
use crate::rate::{YEAR, compute_gcd};

pub const SOURCE: &str = concat!(
    include_str!("script/prelude.lua"),
    include_str!("script/bucket.lua"),
    include_str!("script/window.lua"),
    include_str!("script/batch.lua"),
);

pub static SCRIPT: LazyLock<::redis::Script> = LazyLock::new(|| ::redis::Script::new(SOURCE));

/// 71 years. With today's time added, it is still exact in a double.
pub const MAX_MICROS: u64 = 1 << 51;

/// A policy's member in the script's units.
#[derive(Clone, Copy, PartialEq)]
pub struct ScriptPolicy {
    kind: u8,
    /// For a bucket, the length of a microsecond and of a permit. For a window, its count and period.
    units: [f64; 2],
    tolerance: f64,
    queue_capacity: f64,
}

impl ScriptPolicy {
    pub fn new(policy: &AnyPolicy) -> Checked<Self> {
        let (count, period) =
            (u128::from(policy.get_rate().count), u128::from(policy.get_rate().period));
        let kind = match policy.0 {
            AnyAlgorithm::WarmUp(_) => return Err("Redis cannot hold a warming-up policy"),
            AnyAlgorithm::SlidingLog(_) => {
                let units = [count as f64, period.div_ceil(1_000) as f64];
                return Ok(Self { kind: 4, units, tolerance: 0.0, queue_capacity: 0.0 });
            }
            AnyAlgorithm::Gcra(gcra) => gcra.kind,
        };
        let (kind, tolerance, queue_capacity) = match kind {
            BucketKind::Token { burst } => (1, u128::from(burst) * period, u64::MAX),
            BucketKind::Leaky { queue_capacity } => (2, 0, queue_capacity),
            BucketKind::Bursty { max_stored } => (3, u128::from(max_stored) * count, u64::MAX),
        };
        let common = compute_gcd(count * 1_000, period);
        let [parts, interval, scaled_tolerance] =
            [count * 1_000, period, tolerance].map(|amount| (amount / common) as f64);
        if tolerance / count > u128::from(50 * YEAR) {
            Err("on Redis, a burst must refill within 50 years")
        } else if parts > MAX_MICROS as f64 {
            Err("the count is too large for Redis")
        } else {
            // One more permit is at the outlet.
            let queue_capacity = (queue_capacity as f64 + 1.0) * interval;
            Ok(Self { kind, units: [parts, interval], tolerance: scaled_tolerance, queue_capacity })
        }
    }

    pub fn write_policy(&self, bytes: &mut Vec<u8>) {
        bytes.push(self.kind);
        push_numbers(bytes, &[self.units[0], self.units[1], self.tolerance, self.queue_capacity]);
    }

    /// Whether several requests pass in turn exactly when their sum passes.
    pub fn is_additive(&self) -> bool {
        matches!(self.kind, 1 | 4)
    }

    /// How far `permits` lower a receipt.
    pub fn get_receipt_cost(&self, permits: u64) -> f64 {
        if self.kind == 4 { 0.0 } else { permits as f64 * self.units[1] }
    }

    /// What one unit of a receipt of `bits` bits stands for.
    pub fn get_receipt_unit(&self, bits: u32) -> f64 {
        ((self.tolerance + self.units[0]) / f64::from((1u32 << bits) - 1)).ceil()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Reserve = 1,
    Status = 2,
    Charge = 3,
    Refund = 4,
    Pause = 5,
    Reset = 6,
}

/// One key's part of a call.
pub struct MemberCall {
    pub key: Arc<[u8]>,
    /// Where format 1 kept this key's state, if that was another key.
    pub legacy_key: Option<Arc<[u8]>>,
    pub policy: ScriptPolicy,
    pub permits: u64,
    /// The permits and the repayment time to restore if the key is missing.
    pub debt: [f64; 2],
    /// For a refund: the permits granted, their due time, the grant's time and its receipt.
    pub grant: [f64; 4],
}

/// An operation on one or more keys, which the script applies atomically.
pub struct Call {
    pub operation: Operation,
    /// The longest wait, or the length of a pause.
    pub duration: u64,
    /// How far back a reservation is dated.
    pub lag: u64,
    pub members: SmallVec<[MemberCall; 1]>,
}

/// A key's state after a call. Times count from the server's `now`.
#[derive(Clone, Copy)]
pub struct MemberReply {
    pub is_refused: bool,
    /// Whether the key was missing although it had debt.
    pub was_lost: bool,
    /// Whether the key stays under another policy than the call's.
    pub has_other_policy: bool,
    /// Negative for a reservation that was dated back.
    pub wait: f64,
    pub remaining: u64,
    pub reset_after: u64,
    pub paused_for: u64,
    /// For a bucket, the unused tolerance. For a window, when its oldest permit expires.
    pub receipt: f64,
}

pub struct Reply {
    pub now: u64,
    /// Orders the replies that one process has had.
    pub sequence: u64,
    pub members: SmallVec<[MemberReply; 1]>,
}

pub fn push_numbers(bytes: &mut Vec<u8>, numbers: &[f64]) {
    numbers.iter().for_each(|number| bytes.extend_from_slice(&number.to_le_bytes()));
}
