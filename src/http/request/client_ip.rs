//! Which address a request is from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ::http::header::{FORWARDED, HeaderMap, HeaderName};
use ipnet::IpNet;

use super::head::{Extractor, RequestHead};

pub struct ClientIpResolver {
    pub get_peer: Option<Extractor<Option<IpAddr>>>,
    pub has_proxies: bool,
    pub trusted_proxies: Vec<IpNet>,
    /// Whether a peer without an address, as on a Unix socket, is a trusted proxy.
    pub trusts_unix_peer: bool,
    pub header: HeaderName,
    pub ipv6_mask: u128,
}

#[derive(Clone, Copy)]
pub struct Client {
    pub address: IpAddr,
    /// False if the address is that of a proxy which has not said whom it forwards for.
    pub is_certain: bool,
}

pub fn format_address(bits: u128) -> String {
    Ipv6Addr::from_bits(bits).to_canonical().to_string()
}

impl ClientIpResolver {
    /// The client behind any trusted proxies.
    pub fn find_client(&self, request: &RequestHead<'_>) -> Option<Client> {
        let peer = match &self.get_peer {
            None => find_peer(request, |peer| peer),
            Some(get_peer) => get_peer(request),
        };
        match self.has_proxies {
            true => self.resolve_forwarded(peer.map(|peer| peer.to_canonical()), request.headers),
            false => Some(Client { address: peer?, is_certain: true }),
        }
    }

    #[inline(always)]
    pub fn find_key(&self, request: &RequestHead<'_>) -> Option<u128> {
        match self.has_proxies || self.get_peer.is_some() {
            true => Some(self.compute_key(self.find_client(request)?.address)),
            false => find_peer(
                request,
                #[inline(always)]
                |peer| self.compute_key(peer),
            ),
        }
    }

    /// The key of an address, or of an IPv6 prefix that is one client.
    pub fn parse_key(&self, text: &str) -> Option<u128> {
        let is_one_client = |network: &IpNet| {
            network.addr().is_ipv6()
                && u32::from(network.prefix_len()) >= self.ipv6_mask.count_ones()
        };
        let prefix = || parse_network(text).filter(is_one_client).map(|network| network.addr());
        Some(self.compute_key(parse_node(text.as_bytes(), false).or_else(prefix)?))
    }

    /// What a client is counted by: an IPv4 address in its mapped form, or an IPv6 prefix.
    #[inline(always)]
    fn compute_key(&self, client: IpAddr) -> u128 {
        match client {
            IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
            IpAddr::V6(address) => self.compute_ipv6_key(address),
        }
    }

    fn compute_ipv6_key(&self, address: Ipv6Addr) -> u128 {
        let map_ipv4 = |bits: u128| Ipv4Addr::from_bits(bits as u32).to_ipv6_mapped().to_bits();
        // Under these prefixes, the low bits are an IPv4 client.
        match address.segments() {
            [0, 0, 0, 0, 0, 0xFFFF, ..]
            | [0, 0, 0, 0, 0xFFFF, 0, ..]
            | [0x64, 0xFF9B, 0, 0, 0, 0, ..] => map_ipv4(address.to_bits()),
            // Teredo inverts them.
            [0x2001, 0, ..] => map_ipv4(!address.to_bits()),
            // A local NAT64 prefix has them at an offset that its operator chooses.
            [0x64, 0xFF9B, 1, ..] => address.to_bits(),
            _ => address.to_bits() & self.ipv6_mask,
        }
    }

    /// Walks from the right, so that nothing a client wrote further left is ever read. An
    /// unreadable entry leaves the proxy that passed it on as the client.
    #[inline(never)]
    fn resolve_forwarded(&self, mut client: Option<IpAddr>, headers: &HeaderMap) -> Option<Client> {
        let (is_standard, has_port) =
            (self.header == FORWARDED, self.header == "cloudfront-viewer-address");
        let lines = headers.get_all(&self.header).into_iter().rev();
        let mut entries = lines
            .flat_map(|line| split_from_right(line.as_bytes(), b','))
            .filter(|entry| !entry.trim_ascii().is_empty());
        let is_trusted = |address| contains_address(&self.trusted_proxies, address);
        while client.map_or(self.trusts_unix_peer, is_trusted)
            && let Some(entry) = entries.next()
        {
            let node = if is_standard { find_for_parameter(entry) } else { Some(entry) };
            match node.and_then(|node| parse_node(node, has_port)) {
                Some(address) => client = Some(address.to_canonical()),
                None => return Some(Client { address: client?, is_certain: false }),
            }
        }
        Some(Client { address: client?, is_certain: true })
    }
}

pub fn contains_address(networks: &[IpNet], address: IpAddr) -> bool {
    networks.iter().any(|network| network.contains(&address.to_canonical()))
}

/// Splits at each `separator` outside quoted strings. Going from the right, an unbalanced quote
/// that a client wrote cannot reach into a proxy's entry.
fn split_from_right(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let (text, mut is_quoted) = (rest?, false);
        let separator_index = (0..text.len()).rev().find(|&index| {
            let is_escaped =
                || text[..index].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1;
            is_quoted ^= text[index] == b'"' && !is_escaped();
            text[index] == separator && !is_quoted
        });
        rest = separator_index.map(|index| &text[..index]);
        Some(&text[separator_index.map_or(0, |index| index + 1)..])
    })
}

fn find_for_parameter(element: &[u8]) -> Option<&[u8]> {
    split_from_right(element, b';').find_map(|pair| {
        let (name, value) = pair.split_at(pair.iter().position(|byte| *byte == b'=')?);
        name.trim_ascii().eq_ignore_ascii_case(b"for").then_some(&value[1..])
    })
}

/// An address, perhaps with quotes, brackets or a port.
fn parse_node(node: &[u8], has_port: bool) -> Option<IpAddr> {
    let node = str::from_utf8(node).ok()?.trim().trim_matches('"');
    if let Some(bracketed) = node.strip_prefix('[') {
        return bracketed.split_once(']')?.0.parse().ok();
    }
    let without_port = || node.rsplit_once(':')?.0.parse().ok();
    if has_port {
        without_port().or_else(|| node.parse().ok())
    } else {
        node.parse().ok().or_else(without_port)
    }
}

pub fn parse_network(text: &str) -> Option<IpNet> {
    let text = text.trim();
    let network = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))?;
    // Addresses are unmapped before they are compared, so a mapped network must be too.
    match (network.addr(), network.addr().to_canonical()) {
        (IpAddr::V6(_), unmapped @ IpAddr::V4(_)) => {
            IpNet::new(unmapped, network.prefix_len().checked_sub(96)?).ok()
        }
        _ => Some(network),
    }
}

/// The address that the caller or the server attached to the request.
/// It converts the address where it finds it, since a copy of an `IpAddr` stalls on its narrow stores.
#[inline(always)]
fn find_peer<T>(request: &RequestHead<'_>, convert: impl Fn(IpAddr) -> T) -> Option<T> {
    if let Some(peer) = request.peer {
        return Some(convert(peer));
    }
    #[cfg(feature = "axum")]
    {
        use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
        if let Some(ConnectInfo(peer)) = request.extensions.get::<ConnectInfo<SocketAddr>>() {
            return Some(convert(peer.ip()));
        }
        if let Some(MockConnectInfo(peer)) = request.extensions.get::<MockConnectInfo<SocketAddr>>()
        {
            return Some(convert(peer.ip()));
        }
    }
    Some(convert(request.extensions.get::<SocketAddr>()?.ip()))
}
