//! What is sent to the script, and what comes back. Times on the server are microseconds.

use std::sync::{Arc, LazyLock};

use smallvec::SmallVec;

use super::keys::{OtherKeys, compute_slot, create_own_key};
use crate::AnyPolicy;
use crate::algorithm::any::AnyAlgorithm;
use crate::algorithm::gcra::BucketKind;
use crate::algorithm::schedule::{END, calendar::Calendar};
use crate::error::Checked;
use crate::outcome::{ServerStatus, to_nanos};
use crate::rate::{YEAR, compute_gcd};
use crate::store::MAX_SERVER_DELAY;

/// An algorithm's file, as a function that a batch calls only if it needs that algorithm.
macro_rules! include_algorithm {
    ($name:literal) => {
        concat!(
            concat!("local load_", $name, " = create_once(function()\n"),
            include_str!(concat!("script/", $name, ".lua")),
            concat!("return ", $name, " end)\n"),
        )
    };
}

pub const SOURCE: &str = concat!(
    include_str!("script/prelude.lua"),
    include_algorithm!("bucket"),
    include_algorithm!("window"),
    include_algorithm!("fixed"),
    include_algorithm!("server"),
    include_str!("script/batch.lua"),
);

pub static SCRIPT: LazyLock<::redis::Script> = LazyLock::new(|| ::redis::Script::new(SOURCE));

/// 71 years. With today's time added, it is still exact in a double.
pub const MAX_MICROS: u64 = 1 << 51;

const TOO_LARGE: &str = "the count is too large for Redis";

/// A calendar is sent as this many boundaries, from the one before the current window's.
const BOUNDARY_COUNT: u64 = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum ScriptKind {
    Token = 1,
    Leaky = 2,
    Bursty = 3,
    SlidingWindow = 4,
    FixedWindow = 5,
    /// What a metered API has reported of its own limit.
    Server = 6,
}

/// A policy's member in the script's units.
#[derive(Clone, Copy, PartialEq)]
pub struct ScriptPolicy {
    pub kind: ScriptKind,
    /// For a bucket, the length of a microsecond and of a permit. For a window, its count and period.
    units: [f64; 2],
    tolerance: f64,
    queue_capacity: f64,
    /// A fixed window's calendar, and a checksum of its zone's name.
    calendar: Option<(&'static Calendar, u16)>,
}

impl ScriptPolicy {
    pub fn new(policy: &AnyPolicy) -> Checked<Self> {
        let (count, period) =
            (u128::from(policy.get_rate().count), u128::from(policy.get_rate().period));
        let create_window = |kind, calendar| {
            let units = [count as f64, period.div_ceil(1_000) as f64];
            Ok(Self { kind, units, tolerance: 0.0, queue_capacity: 0.0, calendar })
        };
        let kind = match policy.0 {
            AnyAlgorithm::WarmUp(_) => return Err("Redis cannot hold a warming-up policy"),
            AnyAlgorithm::SlidingLog(_) => return create_window(ScriptKind::SlidingWindow, None),
            AnyAlgorithm::FixedWindow(_) if count > MAX_MICROS.into() => return Err(TOO_LARGE),
            AnyAlgorithm::FixedWindow(counter) => {
                let add_checksum = |calendar: &'static Calendar| {
                    (
                        calendar,
                        crc16::State::<crc16::XMODEM>::calculate(
                            calendar.get_zone_name().as_bytes(),
                        ),
                    )
                };
                return create_window(
                    ScriptKind::FixedWindow,
                    counter.schedule.calendar.map(add_checksum),
                );
            }
            AnyAlgorithm::Gcra(gcra) => gcra.kind,
        };
        let (kind, tolerance, queue_capacity) = match kind {
            BucketKind::Token { burst } => {
                (ScriptKind::Token, u128::from(burst) * period, u64::MAX)
            }
            BucketKind::Leaky { queue_capacity } => (ScriptKind::Leaky, 0, queue_capacity),
            BucketKind::Bursty { max_stored } => {
                (ScriptKind::Bursty, u128::from(max_stored) * count, u64::MAX)
            }
        };
        let common = compute_gcd(count * 1_000, period);
        let [parts, interval, scaled_tolerance] =
            [count * 1_000, period, tolerance].map(|amount| (amount / common) as f64);
        if tolerance / count > u128::from(50 * YEAR) {
            Err("on Redis, a burst must refill within 50 years")
        } else if parts > MAX_MICROS as f64 {
            Err(TOO_LARGE)
        } else {
            // One more permit is at the outlet.
            let queue_capacity = (queue_capacity as f64 + 1.0) * interval;
            Ok(Self {
                kind,
                units: [parts, interval],
                tolerance: scaled_tolerance,
                queue_capacity,
                calendar: None,
            })
        }
    }

    /// The member that holds a server's status, with a new one to apply.
    pub fn from_server_status(status: ServerStatus) -> Self {
        let reset_after = to_nanos(status.reset_after).min(MAX_SERVER_DELAY).div_ceil(1_000);
        Self {
            kind: ScriptKind::Server,
            units: [status.limit, status.remaining].map(|count| count.min(MAX_MICROS) as f64),
            tolerance: reset_after as f64,
            queue_capacity: status.is_refilling.into(),
            calendar: None,
        }
    }

    /// `server_time` is an estimate of the server's clock, in Unix nanoseconds.
    pub fn write_policy(&self, bytes: &mut Vec<u8>, server_time: u64) {
        bytes.push(self.kind as u8);
        push_numbers(bytes, &self.units);
        let Some((calendar, checksum)) = self.calendar else {
            return push_numbers(bytes, &[self.tolerance, self.queue_capacity]);
        };
        push_numbers(bytes, &[f64::from(checksum) + 1.0, BOUNDARY_COUNT as f64]);
        let first_index = calendar.get_index(server_time.min(END)).saturating_sub(1);
        for index in first_index..first_index + BOUNDARY_COUNT {
            push_numbers(bytes, &[(calendar.get_start(index) / 1_000) as f64]);
        }
    }

    fn is_window(&self) -> bool {
        matches!(self.kind, ScriptKind::SlidingWindow | ScriptKind::FixedWindow)
    }

    /// Whether several requests pass in turn exactly when their sum passes.
    pub fn is_additive(&self) -> bool {
        self.kind == ScriptKind::Token || self.is_window()
    }

    /// How far `permits` lower a receipt.
    pub fn get_receipt_cost(&self, permits: u64) -> f64 {
        if self.is_window() { 0.0 } else { permits as f64 * self.units[1] }
    }

    /// What one unit of a receipt of `bits` bits stands for.
    pub fn get_receipt_unit(&self, bits: u32) -> f64 {
        ((self.tolerance + self.units[0]) / f64::from((1u32 << bits) - 1)).ceil()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Reserve = 1,
    Prefetch = 2,
    Status = 3,
    Refund = 4,
    Charge = 5,
    ApplyStatus = 6,
    Pause = 7,
    Reset = 8,
    /// Adds what the fallback has granted.
    Report = 9,
    /// A charge that needs every command of its kind.
    Check = 10,
    /// A pause that leaves the key under its policy, and the same unless it is paused already.
    #[cfg(feature = "http")]
    Block = 11,
    #[cfg(feature = "http")]
    BlockOnce = 12,
}

/// One key's part of a call.
#[derive(Clone)]
pub struct MemberCall {
    pub key: Arc<[u8]>,
    pub other_keys: Option<Box<OtherKeys>>,
    /// Whether the call is rejected rather than create the key.
    pub must_exist: bool,
    pub policy: ScriptPolicy,
    pub permits: u64,
    /// The permits and the repayment time to restore if the server has lost them, and when they were seen.
    pub debt: [f64; 3],
    /// For a settlement: the permits granted, their due time, the grant's time and its receipt. For a
    /// report, the second is the time until its permits are repaid.
    pub grant: [f64; 4],
}

impl MemberCall {
    pub fn new(key: Arc<[u8]>, policy: ScriptPolicy, permits: u64) -> Self {
        Self {
            key,
            other_keys: None,
            must_exist: false,
            policy,
            permits,
            debt: [0.0; 3],
            grant: [0.0; 4],
        }
    }
}

/// An operation on one or more keys, which the script applies atomically.
#[derive(Clone)]
pub struct Call {
    pub operation: Operation,
    /// The longest wait, the length of a pause, or how long prefetched permits may be held.
    pub duration: u64,
    /// How far back a reservation is dated. A negative value is its shortest wait.
    pub lag: i64,
    pub members: SmallVec<[MemberCall; 1]>,
}

impl Call {
    /// A check for each kind of state in `kinds`, each on a short-lived key of its own.
    pub fn create_checks(
        kinds: impl IntoIterator<Item = ScriptKind>,
        service_prefix: &str,
        slot: Option<u16>,
    ) -> Vec<Self> {
        let mut checks: Vec<Self> = Vec::new();
        for kind in kinds {
            let (kind, units, name) = match kind {
                ScriptKind::SlidingWindow => (ScriptKind::SlidingWindow, [1e9, 1e3], "w"),
                ScriptKind::FixedWindow => (ScriptKind::FixedWindow, [1e9, 1e3], "f"),
                _ => (ScriptKind::Token, [1.0, 1.0], "b"),
            };
            if checks.iter().all(|check| check.members[0].policy.kind != kind) {
                let policy = ScriptPolicy {
                    kind,
                    units,
                    tolerance: 0.0,
                    queue_capacity: 0.0,
                    calendar: None,
                };
                let members =
                    [MemberCall::new(create_own_key(service_prefix, slot, name).into(), policy, 1)]
                        .into();
                checks.push(Self { operation: Operation::Check, duration: 0, lag: 0, members });
            }
        }
        checks
    }

    /// `None` if its keys are in several slots.
    pub fn compute_slot(&self) -> Option<u16> {
        let mut slots = self.members.iter().map(|member| compute_slot(&member.key));
        slots.next().filter(|slot| slots.all(|other| other == *slot))
    }
}

/// A key's state after a call. Times count from the server's `now`.
#[derive(Clone, Copy)]
pub struct MemberReply {
    pub is_refused: bool,
    /// Whether the key was missing although it had debt.
    pub was_lost: bool,
    /// Whether the key stays under another policy than the call's.
    pub has_other_policy: bool,
    /// Whether the key does not exist, and had to.
    pub is_missing: bool,
    /// Whether the key follows a server's status, which the call did not include.
    pub needs_server_member: bool,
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

impl Reply {
    pub fn needs_server_member(&self) -> bool {
        self.members.iter().any(|member| member.needs_server_member)
    }
}

pub fn push_numbers(bytes: &mut Vec<u8>, numbers: &[f64]) {
    numbers.iter().for_each(|number| bytes.extend_from_slice(&number.to_le_bytes()));
}
