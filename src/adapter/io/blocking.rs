//! `Read` and `Write`.

use std::io::{self, Read, Write};
use std::time::Duration;

use super::transfer::{RUN_NANOS, Transfer};
use super::{REOPENING_POLL_INTERVAL, ThrottledIo};
use crate::SyncRateLimiter;
use crate::algorithm::Request;
use crate::clock::DEFAULT_SLACK;
use crate::limiter::erased::get_limit;
use crate::limiter::limit::{Limit, settle_grant};
use crate::limiter::waiting::try_bypass_queue;
use crate::outcome::{Grant, to_nanos};
use crate::wait::waiter::block_in_queue;

impl Transfer {
    fn yield_thread(&mut self, limit: &dyn Limit) {
        // In real time, since threads run in that whatever the limiter's clock.
        if self.end_run(limit).is_some() {
            std::thread::sleep(Duration::from_nanos(RUN_NANOS));
        }
    }

    /// Blocks for `length` permits, or for fewer if a new policy cannot grant so many at once. Returns
    /// the grant, and how many bytes to move.
    fn block_for_chunk(&mut self, limit: &dyn Limit, mut length: usize) -> (Grant, usize) {
        loop {
            if let Some(grant) = try_bypass_queue(limit, Request::new(length as u64, 0)) {
                return (grant, length);
            }
            let request = self.create_request(limit, length, to_nanos(DEFAULT_SLACK));
            match (block_in_queue(limit, request), length) {
                (Ok(grant), _) => {
                    self.record_wait(limit);
                    return (grant, self.limit_length(limit, length));
                }
                (Err(_), 1) => limit.park_until(limit.read_time() + REOPENING_POLL_INTERVAL),
                (Err(_), _) => length = self.choose_chunk_length(limit, length / 2),
            }
        }
    }
}

impl<T: Read, L: SyncRateLimiter> Read for ThrottledIo<'_, T, L> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (limit, transfer) = (get_limit(&self.limiter), &mut self.reads);
        transfer.yield_thread(limit);
        let chunk_length = transfer.choose_chunk_length(limit, buffer.len());
        let byte_count = self.io.read(&mut buffer[..chunk_length])?;
        let mut unpaid_count = byte_count;
        while unpaid_count > 0 {
            let length = transfer.limit_length(limit, unpaid_count);
            let paid_count = transfer.block_for_chunk(limit, length).0.get_permits() as usize;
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
                let length = transfer.choose_chunk_length(limit, buffer.len());
                transfer.block_for_chunk(limit, length)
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
