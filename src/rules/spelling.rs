//! Which spellings of a value name the same client.

use std::borrow::Cow;

use crate::rules::address::ClientNetwork;

/// What a domain's rules and its gate ignore in the values of one key.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spelling {
    /// A rule with this key has `fold`.
    pub folds: bool,
    /// IPv6 addresses are counted by the network of this length.
    pub ipv6_prefix: Option<u8>,
}

impl Spelling {
    /// The one spelling under which the client of this value has its record.
    pub fn canonical(self, value: &[u8]) -> Cow<'_, [u8]> {
        let value = if self.folds {
            fold(value)
        } else {
            value.into()
        };
        // A bare IPv4 address has only one spelling.
        if !value.contains(&b':') && !value.ends_with(b"/32") {
            return value;
        }
        match self.network(&value) {
            Some(client) if self.ipv6_prefix.is_none() && client.is_one_address() => {
                client.net().addr().to_string().into_bytes().into()
            }
            Some(client) => client.to_string().into_bytes().into(),
            None => value,
        }
    }

    /// The network that `value` spells, if that holds more than one client.
    pub fn network_of_many(self, value: &[u8]) -> Option<ClientNetwork> {
        self.network(value).filter(|network| {
            let is_subscriber = network.net().addr().is_ipv6()
                && Some(network.net().prefix_len()) == self.ipv6_prefix;
            !network.is_one_address() && !is_subscriber
        })
    }

    fn network(self, value: &[u8]) -> Option<ClientNetwork> {
        ClientNetwork::parse(value, self.ipv6_prefix.unwrap_or(128))
    }
}

/// The value in lower case, with no space round it.
pub fn fold(value: &[u8]) -> Cow<'_, [u8]> {
    let folded = match str::from_utf8(value) {
        // Upper case first, so that letters with two lower cases, such as σ and ς, become one.
        Ok(text) => text.trim().to_uppercase().to_lowercase().into_bytes(),
        Err(_) => value.trim_ascii().to_ascii_lowercase(),
    };
    if folded == value {
        value.into()
    } else {
        folded.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_client_has_one_canonical_form() {
        let plain = Spelling::default();
        let folding = Spelling {
            folds: true,
            ..plain
        };
        let by_network = Spelling {
            ipv6_prefix: Some(64),
            ..plain
        };
        for (spelling, value, canonical) in [
            (plain, " Ada", " Ada"),
            (plain, "a:b", "a:b"),
            (plain, "2001:DB8:0::0007", "2001:db8::7"),
            (plain, "::ffff:192.0.2.1", "192.0.2.1"),
            (folding, "\u{a0}ADA@Example.com\t", "ada@example.com"),
            (folding, "οδοσ", "οδος"),
            (folding, "ΟΔΟΣ", "οδος"),
            (by_network, "2001:db8:1::7", "2001:db8:1::/64"),
            (by_network, "2001:DB8:1:0::/64", "2001:db8:1::/64"),
            (by_network, "192.0.2.1", "192.0.2.1"),
        ] {
            assert_eq!(
                &*spelling.canonical(value.as_bytes()),
                canonical.as_bytes(),
                "{value}"
            );
        }
    }

    #[test]
    fn only_a_network_that_is_counted_as_one_is_a_client() {
        let spelling = Spelling {
            folds: false,
            ipv6_prefix: Some(64),
        };
        let is_many = |value: &str| spelling.network_of_many(value.as_bytes()).is_some();
        assert_eq!(["192.0.2.0/24", "2001:db8::/48"].map(is_many), [true; 2]);
        assert_eq!(
            ["192.0.2.1", "2001:db8::/64", "2001:db8::1", "ada"].map(is_many),
            [false; 4]
        );
    }
}
