//! The ledgers of inline keys that have been refunded. A decision never reads one, so the key's word
//! stays in its slot.

use std::collections::BTreeMap;

use crate::algorithm::Ledger;
use crate::algorithm::ledger::BucketLedger;

/// By slot index.
#[derive(Default)]
pub struct KeyLedgers {
    ledgers: BTreeMap<usize, Box<BucketLedger>>,
    bytes: usize,
}

/// With its share of the map's nodes, and the allocator's headers.
fn measure_bytes(ledger: &BucketLedger) -> usize {
    size_of::<BucketLedger>() + ledger.get_heap_bytes() + 80
}

impl KeyLedgers {
    #[inline]
    pub fn get_ledger(&self, index: usize) -> Option<&BucketLedger> {
        self.ledgers.get(&index).map(|ledger| &**ledger)
    }

    pub fn insert_ledger(&mut self, index: usize, ledger: Box<BucketLedger>) {
        self.bytes += measure_bytes(&ledger);
        self.bytes -= self.ledgers.insert(index, ledger).map_or(0, |old| measure_bytes(&old));
    }

    #[inline]
    pub fn take_ledger(&mut self, index: usize) -> Option<Box<BucketLedger>> {
        self.get_ledger(index)?;
        self.ledgers.remove(&index).inspect(|ledger| self.bytes -= measure_bytes(ledger))
    }

    pub fn drop_expired(&mut self, now: u64) {
        self.ledgers.retain(|_, ledger| ledger.get_expiry() > now);
        self.bytes = self.ledgers.values().map(|ledger| measure_bytes(ledger)).sum();
    }

    pub fn get_bytes(&self) -> usize {
        self.bytes
    }
}
