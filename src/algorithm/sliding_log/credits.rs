//! The amounts that `refund.rs` adds to whole segments of a pool, and that decisions read.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::sync::AtomicU64;

/// A smaller pool is one segment.
const MIN_DIVIDED_CAPACITY: u64 = 32;

/// What refunds have added to a pool. Only the holder of the settlement lock writes it.
pub(super) struct Credits {
    /// Segments from this one on have no credit, whatever an earlier cycle has left in `amounts`.
    pub end: AtomicU64,
    pub last_time: AtomicU64,
    /// Circular, with room for twice the pool's segments.
    amounts: Box<[AtomicU64]>,
    pub emptied_count: AtomicU64,
    /// With more empty batches, a decision could find the pool full. 0 if there is no limit.
    pub max_empty_count: u32,
    pub segment_shift: u32,
}

impl Credits {
    pub fn new(capacity: u64, max_empty_count: Option<u64>) -> Self {
        let segment_shift = if capacity < MIN_DIVIDED_CAPACITY { 63 } else { capacity.ilog2() / 2 };
        Self {
            end: AtomicU64::new(0),
            last_time: AtomicU64::new(0),
            amounts: (0..(2 * capacity) >> segment_shift).map(|_| AtomicU64::new(0)).collect(),
            emptied_count: AtomicU64::new(0),
            max_empty_count: max_empty_count.map_or(0, |count| count as u32),
            segment_shift,
        }
    }

    pub fn get_heap_bytes(&self) -> usize {
        size_of_val(&*self.amounts)
    }

    #[inline(always)]
    pub fn get_amount(&self, segment: u64) -> &AtomicU64 {
        get_circular(&self.amounts, segment)
    }

    /// What to add to the total of the entry at `index`.
    #[inline(always)]
    pub fn get_credit(&self, index: u64) -> u64 {
        let segment = index >> self.segment_shift;
        // Both pair with the stores in `raise_totals`.
        if segment < self.end.load(Acquire) { self.get_amount(segment).load(Acquire) } else { 0 }
    }

    /// The time of the last refund whose raise the caller has loaded, or of a later one.
    #[inline(always)]
    pub fn get_last_time(&self) -> u64 {
        // Relaxed: each raise releases it.
        self.last_time.load(Relaxed)
    }
}

/// `items` has a length that is a power of two.
#[inline(always)]
pub(super) fn get_circular<T>(items: &[T], index: u64) -> &T {
    assert!(!items.is_empty());
    &items[index as usize & (items.len() - 1)]
}
