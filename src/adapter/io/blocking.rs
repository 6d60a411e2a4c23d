//! `Read` and `Write`.

use std::io::{self, Read, Write};
use std::time::Duration;

use super::transfer::Transfer;
use super::{REOPENING_POLL_INTERVAL, ThrottledIo};
use crate::SyncRateLimiter;
use crate::algorithm::Request;
use crate::clock::DEFAULT_SLACK;
use crate::limiter::erased::get_limit;
use crate::limiter::limit::{Limit, settle_grant};
use crate::limiter::waiting::try_bypass_queue;
use crate::outcome::{Grant, to_nanos};
use crate::wait::waiter::block_in_queue;

/// Long enough for a thread that has been woken to run.
const YIELD_DURATION: Duration = Duration::from_micros(100);

impl Transfer {
    fn yield_thread(&mut self, limit: &dyn Limit) {
        if self.take_yield(limit) {
            std::thread::sleep(YIELD_DURATION);
        }
    }

    /// Blocks for `length` permits, or for fewer if a new policy cannot grant so many at once.
    fn block_for_chunk(&mut self, limit: &dyn Limit, mut length: usize) -> Grant {
        loop {
            let grant = try_bypass_queue(limit, Request::new(length as u64, 0)).or_else(|| {
                block_in_queue(limit, self.create_request(limit, length, to_nanos(DEFAULT_SLACK)))
                    .ok()
            });
            match (grant, length) {
                (Some(grant), _) => return grant,
                (None, 1) => limit.park_until(limit.read_time() + REOPENING_POLL_INTERVAL),
                (None, _) => length = self.get_chunk_length(limit, length / 2),
            }
        }
    }
}

impl<T: Read, L: SyncRateLimiter> Read for ThrottledIo<'_, T, L> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (limit, transfer) = (get_limit(&self.limiter), &mut self.reads);
        transfer.yield_thread(limit);
        let chunk_length = transfer.get_chunk_length(limit, buffer.len());
        let byte_count = self.io.read(&mut buffer[..chunk_length])?;
        let mut unpaid_count = byte_count;
        while unpaid_count > 0 {
            let paid_count = transfer.block_for_chunk(limit, unpaid_count).get_permits() as usize;
            transfer.record_bytes(paid_count);
            unpaid_count -= paid_count;
        }
        Ok(byte_count)
    }
}

impl<T: Write, L: SyncRateLimiter> Write for ThrottledIo<'_, T, L> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        let (limit, transfer) = (get_limit(&self.limiter), &mut self.writes);
        let (grant, length) = match transfer.try_reserve_all(limit, buffer.len()) {
            Some(grant) => (grant, buffer.len()),
            None => {
                transfer.yield_thread(limit);
                let length = transfer.get_chunk_length(limit, buffer.len());
                let grant = transfer.block_for_chunk(limit, length);
                let length = Transfer::get_usable_length(limit, &grant);
                (grant, length)
            }
        };
        let result = self.io.write(&buffer[..length]);
        let byte_count = *result.as_ref().unwrap_or(&0);
        transfer.record_bytes(byte_count);
        settle_grant(limit, &grant, byte_count as u64);
        result
    }

    fn flush(&mut self) -> io::Result<()> {
        self.io.flush()
    }
}
