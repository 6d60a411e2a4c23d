//! Days, weeks and months in a time zone.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use jiff::civil::{Date, date};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::rate::SECOND;
use crate::sync::{UnorderedU64, lock_mutex};

const MINUTE: u64 = 60 * SECOND;

/// Window 0 starts on this day. It is a Monday and the first of a month, and before the epoch in
/// every zone.
const FIRST_DAY: Date = date(1969, 12, 1);

/// The cached window is its start and its length in minutes, above its index.
const INDEX_BITS: u32 = 18;
const LENGTH_BITS: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CalendarUnit {
    Day,
    Week,
    Month,
}

/// There is one for each zone and unit, so that a policy can be `Copy`.
#[derive(Debug)]
pub struct Calendar {
    pub unit: CalendarUnit,
    zone_name: String,
    zone: TimeZone,
    /// The window of the last decision. Every value is a whole, true window.
    cached: UnorderedU64,
}

/// Each zone and unit has one instance.
impl PartialEq for Calendar {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Calendar {
    pub fn get_zone_name(&self) -> &str {
        &self.zone_name
    }

    /// `None` if there is no zone of that name, in any letter case.
    pub fn open_calendar(zone_name: &str, unit: CalendarUnit) -> Option<&'static Self> {
        static CALENDARS: Mutex<BTreeMap<(String, CalendarUnit), &Calendar>> =
            Mutex::new(BTreeMap::new());
        let zone = TimeZone::get(&zone_name.trim().replace(' ', "_")).ok()?;
        let zone_name = zone.iana_name()?.to_owned();
        Some(lock_mutex(&CALENDARS).entry((zone_name.clone(), unit)).or_insert_with(|| {
            // An empty window, at an index that no time has.
            let cached = UnorderedU64::new((1 << INDEX_BITS) - 1);
            Box::leak(Box::new(Self { unit, zone_name, zone, cached }))
        }))
    }

    /// The cached window's index, start and length.
    #[inline(always)]
    fn load_cached(&self) -> (u64, u64, u64) {
        let cached = self.cached.load(Relaxed);
        let (start, length) =
            (cached >> (INDEX_BITS + LENGTH_BITS), (cached >> INDEX_BITS) % (1 << LENGTH_BITS));
        (cached % (1 << INDEX_BITS), start * MINUTE, length * MINUTE)
    }

    #[inline(always)]
    pub fn get_current(&self, unix_time: u64) -> (u64, u64) {
        match self.load_cached() {
            (index, start, length) if unix_time.wrapping_sub(start) < length => {
                (index, start + length)
            }
            _ => self.cache_window(unix_time),
        }
    }

    #[cold]
    #[inline(never)]
    fn cache_window(&self, unix_time: u64) -> (u64, u64) {
        let index = self.compute_index(unix_time);
        let [start, end] = [index, index + 1].map(|index| self.compute_start(index));
        let minutes = (start / MINUTE) << LENGTH_BITS | ((end - start) / MINUTE);
        self.cached.store(minutes << INDEX_BITS | index, Relaxed);
        (index, end)
    }

    #[inline]
    pub fn get_index(&self, unix_time: u64) -> u64 {
        match self.load_cached() {
            (index, start, length) if unix_time.wrapping_sub(start) < length => index,
            _ => self.compute_index(unix_time),
        }
    }

    #[inline]
    pub fn get_start(&self, index: u64) -> u64 {
        match self.load_cached() {
            (cached, start, _) if index == cached => start,
            (cached, start, length) if index == cached + 1 => start + length,
            _ => self.compute_start(index),
        }
    }

    fn compute_index(&self, unix_time: u64) -> u64 {
        let timestamp = Timestamp::from_nanosecond(unix_time.into()).expect("any u64 is in range");
        let day = self.zone.to_datetime(timestamp).date();
        let day_count = (day.duration_since(FIRST_DAY).as_hours() / 24).cast_unsigned();
        let index = match self.unit {
            CalendarUnit::Day => day_count,
            CalendarUnit::Week => day_count / 7,
            CalendarUnit::Month => {
                (i64::from(day.year() - 1970) * 12 + i64::from(day.month())).cast_unsigned()
            }
        };
        // The boundaries decide, since a clock that is set back can show the day before again.
        (index.saturating_sub(1)..index + 1)
            .find(|index| unix_time < self.compute_start(index + 1))
            .unwrap_or(index + 1)
    }

    /// The first moment of the window's first day, which is not midnight where that is skipped.
    fn compute_start(&self, index: u64) -> u64 {
        let span = match (self.unit, index.cast_signed()) {
            (CalendarUnit::Day, index) => index.days(),
            (CalendarUnit::Week, index) => index.weeks(),
            (CalendarUnit::Month, index) => index.months(),
        };
        let start =
            self.zone.to_timestamp((FIRST_DAY + span).into()).expect("the day is before 2300");
        u64::try_from(start.as_second()).map_or(0, |seconds| seconds.div_ceil(60) * MINUTE)
    }
}
