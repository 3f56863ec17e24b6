//! Which client an IP address stands for.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// One subscriber commonly holds a whole network of this length.
pub const DEFAULT_IPV6_PREFIX: u8 = 64;

/// The address or network that is counted as one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientNetwork(IpNet);

impl ClientNetwork {
    /// An IPv4 client is itself, also inside an IPv6 address. Any other is its network of `ipv6_prefix` bits.
    pub fn of(given: IpNet, ipv6_prefix: u8) -> Self {
        let IpAddr::V6(address) = given.addr() else {
            return Self(given);
        };
        match embedded_ipv4(address) {
            Some(inner) if given.prefix_len() == 128 => Self(IpAddr::from(inner).into()),
            _ => Self(IpNet::new_assert(given.addr(), ipv6_prefix.min(given.prefix_len())).trunc()),
        }
    }

    /// Reads an address or a network. Any other value is `None`.
    pub fn parse(value: &[u8], ipv6_prefix: u8) -> Option<Self> {
        let text = str::from_utf8(value).ok()?;
        let given = text
            .parse::<IpAddr>()
            .map(IpNet::from)
            .or_else(|_| text.parse())
            .ok()?;
        Some(Self::of(given, ipv6_prefix))
    }

    pub fn net(self) -> IpNet {
        self.0
    }

    pub fn is_one_address(self) -> bool {
        self.0.prefix_len() == self.0.max_prefix_len()
    }
}

/// An IPv4 address is shown alone, and anything else with its length. Counters are named by this text.
impl fmt::Display for ClientNetwork {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            IpNet::V4(network) if network.prefix_len() == 32 => network.addr().fmt(out),
            network => network.fmt(out),
        }
    }
}

/// The IPv4 client behind an address of a translator or a tunnel.
pub fn embedded_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let bits = address.to_bits();
    let inner = match address.segments() {
        // These are mapped addresses, and NAT64's well-known and local prefixes.
        [0, 0, 0, 0, 0, 0xffff, ..]
        | [0x64, 0xff9b, 0, 0, 0, 0, ..]
        | [0x64, 0xff9b, 1, _, 0, 0, ..] => bits as u32,
        // This is 6to4.
        [0x2002, ..] => (bits >> 80) as u32,
        // Teredo inverts the address.
        [0x2001, 0, ..] => !bits as u32,
        _ => return None,
    };
    Some(inner.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_stands_for_its_network_or_for_the_ipv4_client_inside() {
        for (value, client) in [
            ("192.0.2.1", "192.0.2.1"),
            ("::ffff:192.0.2.1", "192.0.2.1"),
            ("64:ff9b::c000:201", "192.0.2.1"),
            ("64:ff9b:1:fffe::c000:201", "192.0.2.1"),
            ("2002:c000:201:7::1", "192.0.2.1"),
            ("2001:0:4136:e378:8000:63bf:3fff:fdfe", "192.0.2.1"),
            ("2001:DB8:0:1ff::5", "2001:db8:0:100::/56"),
            ("2001:db8:0:1ff::/64", "2001:db8:0:100::/56"),
            ("2001:db8::/32", "2001:db8::/32"),
        ] {
            assert_eq!(
                ClientNetwork::parse(value.as_bytes(), 56)
                    .unwrap()
                    .to_string(),
                client,
                "{value}"
            );
        }
        assert_eq!(ClientNetwork::parse(b"ada", 56), None);
    }
}
