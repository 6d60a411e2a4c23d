//! Tokio's `AsyncRead` and `AsyncWrite`.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::transfer::Transfer;
use super::{REOPENING_POLL_INTERVAL, ThrottledIo};
use crate::RateLimiter;
use crate::algorithm::Request;
use crate::limiter::erased::{get_limit, get_timed_store};
use crate::limiter::limit::settle_grant;
use crate::limiter::waiting::try_bypass_queue;
use crate::outcome::Grant;
use crate::wait::BoxFuture;
use crate::wait::waiter::{PermitWait, wait_in_queue};

/// What one direction is waiting for.
#[derive(Default)]
struct Wait<'a> {
    next_run: PermitWait<'a, ()>,
    permits: PermitWait<'a>,
}

#[derive(Default)]
pub struct AsyncState<'a> {
    read_wait: Wait<'a>,
    write_wait: Wait<'a>,
    /// Read from the inner reader and not yet returned.
    held_bytes: VecDeque<u8>,
}

impl Transfer {
    /// Lets other transfers run, if a run has ended.
    fn poll_next_run<'a, L: RateLimiter + 'a>(
        &mut self,
        wait: &mut Wait<'a>,
        limiter: &Arc<L>,
        context: &mut Context<'_>,
    ) -> Poll<()> {
        let next_run_at =
            wait.permits.0.is_none().then(|| self.end_run(get_limit(limiter))).flatten();
        if next_run_at.is_none() && wait.next_run.0.is_none() {
            return Poll::Ready(());
        }
        let start_wait = || -> BoxFuture<'a, _> {
            let limiter = Arc::clone(limiter);
            Box::pin(async move {
                let (store, time) = (get_timed_store(&limiter), next_run_at.unwrap_or(0));
                // After a late timer, the transfers make up their runs in turn.
                match time > store.read_time() {
                    true => store.sleep_until(time).await,
                    false => tokio::task::yield_now().await,
                }
                Ok(())
            })
        };
        wait.next_run.poll_grant(context, || None, start_wait).map(drop)
    }

    /// Waits for up to `length` bytes: for all if `is_chunk`, or else for a chunk of them. Returns the
    /// grant, and how many bytes to move.
    fn poll_chunk<'a, L: RateLimiter + 'a>(
        &mut self,
        wait: &mut PermitWait<'a>,
        limiter: &Arc<L>,
        (length, mut is_chunk): (usize, bool),
        context: &mut Context<'_>,
    ) -> Poll<(Grant, usize)> {
        let (limit, mut chunk_length) = (get_limit(limiter), length);
        loop {
            let mut has_waited = wait.0.is_some();
            if !has_waited && !is_chunk {
                chunk_length = self.choose_chunk_length(limit, chunk_length);
            }
            let try_bypass_queue = || try_bypass_queue(limit, Request::new(chunk_length as u64, 0));
            let result = wait.poll_grant(context, try_bypass_queue, || {
                has_waited = true;
                let limiter = Arc::clone(limiter);
                let request =
                    self.create_request(limit, chunk_length, get_timed_store(&limiter).get_slack());
                Box::pin(async move {
                    let store = get_timed_store(&limiter);
                    let result = wait_in_queue(store, request).await;
                    if result.is_err() && chunk_length == 1 {
                        store.sleep_until(store.read_time() + REOPENING_POLL_INTERVAL).await;
                    }
                    result
                })
            });
            let Ok(grant) = ready!(result) else {
                // A new policy cannot grant so many at once.
                (chunk_length, is_chunk) = (chunk_length.div_ceil(2), false);
                continue;
            };
            let mut length = length.min(grant.get_permits() as usize);
            if has_waited {
                self.record_wait(limit);
                length = self.limit_length(limit, length);
            }
            return Poll::Ready((grant, length));
        }
    }
}

impl<'a, T: AsyncRead + Unpin, L: RateLimiter + 'a> AsyncRead for ThrottledIo<'a, T, L> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let ThrottledIo { io, limiter, reads: transfer, async_state: state, .. } = self.get_mut();
        let (limit, start) = (get_limit(limiter), buffer.filled().len());
        ready!(transfer.poll_next_run(&mut state.read_wait, limiter, context));
        let is_chunk = state.held_bytes.is_empty();
        if is_chunk {
            let chunk_length = transfer.choose_chunk_length(limit, buffer.remaining());
            if chunk_length == buffer.remaining() {
                ready!(Pin::new(io).poll_read(context, buffer))?;
            } else {
                let mut chunk = ReadBuf::new(buffer.initialize_unfilled_to(chunk_length));
                ready!(Pin::new(io).poll_read(context, &mut chunk))?;
                let byte_count = chunk.filled().len();
                buffer.advance(byte_count);
            }
            if transfer.try_reserve_all(limit, buffer.filled().len() - start).is_some() {
                return Poll::Ready(Ok(()));
            }
            state.held_bytes.extend(&buffer.filled()[start..]);
            buffer.set_filled(start);
        }
        let max_length @ 1.. = state.held_bytes.len().min(buffer.remaining()) else {
            return Poll::Ready(Ok(()));
        };
        let (grant, length) = ready!(transfer.poll_chunk(
            &mut state.read_wait.permits,
            limiter,
            (max_length, is_chunk),
            context
        ));
        buffer.put_slice(&state.held_bytes.make_contiguous()[..length]);
        state.held_bytes.drain(..length);
        transfer.record_bytes(length);
        settle_grant(limit, &grant, length as u64);
        Poll::Ready(Ok(()))
    }
}

impl<'a, T: AsyncWrite + Unpin, L: RateLimiter + 'a> AsyncWrite for ThrottledIo<'a, T, L> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        let ThrottledIo { io, limiter, writes: transfer, async_state: state, .. } = self.get_mut();
        let limit = get_limit(limiter);
        let (grant, length) = match transfer.try_reserve_all(limit, buffer.len()) {
            Some(grant) => (grant, buffer.len()),
            None => {
                ready!(transfer.poll_next_run(&mut state.write_wait, limiter, context));
                ready!(transfer.poll_chunk(
                    &mut state.write_wait.permits,
                    limiter,
                    (buffer.len(), false),
                    context
                ))
            }
        };
        let result = Pin::new(io).poll_write(context, &buffer[..length]);
        // A writer that is not ready holds no permits.
        let byte_count = if let Poll::Ready(Ok(byte_count)) = result { byte_count } else { 0 };
        transfer.record_bytes(byte_count);
        settle_grant(limit, &grant, byte_count as u64);
        result
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().io).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        this.async_state.write_wait = Wait::default();
        Pin::new(&mut this.io).poll_shutdown(context)
    }
}
