//! Which addresses a server's clients may make it connect to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// A network such as `10.0.0.0/8`, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressRange(IpNet);

impl FromStr for AddressRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        range.map(Self).map_err(|_| "write an address or a range, such as 10.0.0.0/8 or fd00::/8")
    }
}

const fn v4(a: u8, b: u8, c: u8, length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, 0), length)
}

const fn v6(a: u16, b: u16, length: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), length)
}

const SPECIAL_V4: [Ipv4Net; 15] = [
    v4(0, 0, 0, 8),       // This host
    v4(10, 0, 0, 8),      // Private
    v4(100, 64, 0, 10),   // Carriers' NAT, and many VPNs
    v4(127, 0, 0, 8),     // Loopback
    v4(169, 254, 0, 16),  // Link-local, with most clouds' metadata
    v4(172, 16, 0, 12),   // Private
    v4(192, 0, 0, 24),    // Protocol assignments
    v4(192, 0, 2, 24),    // Documentation
    v4(192, 88, 99, 24),  // 6to4 relays
    v4(192, 168, 0, 16),  // Private
    v4(198, 18, 0, 15),   // Benchmarks
    v4(198, 51, 100, 24), // Documentation
    v4(203, 0, 113, 24),  // Documentation
    v4(224, 0, 0, 3),     // Multicast, reserved and broadcast
    // Azure's host agent, which looks public but is reached only from inside a machine.
    Ipv4Net::new_assert(Ipv4Addr::new(168, 63, 129, 16), 32),
];

const GLOBAL_UNICAST: Ipv6Net = v6(0x2000, 0, 3);
const SPECIAL_V6: [Ipv6Net; 4] = [
    v6(0x2001, 0, 23),     // Protocol assignments, Teredo among them
    v6(0x2001, 0xdb8, 32), // Documentation
    v6(0x2002, 0, 16),     // 6to4
    v6(0x3fff, 0, 20),     // Documentation
];
/// How a network with only IPv6 reaches IPv4.
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);

/// An IPv6 address that stands for an IPv4 one is judged as that.
pub(super) fn is_permitted(address: IpAddr, allowed: &[AddressRange]) -> bool {
    let meant = match address {
        IpAddr::V6(v6) if NAT64.contains(&v6) => Ipv4Addr::from_bits(v6.to_bits() as u32).into(),
        other => other.to_canonical(),
    };
    let is_public = match meant {
        IpAddr::V4(v4) => !SPECIAL_V4.iter().any(|range| range.contains(&v4)),
        IpAddr::V6(v6) => {
            GLOBAL_UNICAST.contains(&v6) && !SPECIAL_V6.iter().any(|range| range.contains(&v6))
        }
    };
    is_public || allowed.iter().any(|range| range.0.contains(&meant))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn permitted(address: &str, allowed: &[&str]) -> bool {
        let allowed: Vec<_> = allowed.iter().map(|range| range.parse().unwrap()).collect();
        is_permitted(address.parse().unwrap(), &allowed)
    }

    /// Each IPv4 address also in its two IPv6 forms.
    fn forms(addresses: &str) -> impl Iterator<Item = String> {
        addresses.split_whitespace().flat_map(|address| {
            let prefixes =
                if address.contains(':') { &[""][..] } else { &["", "::ffff:", "64:ff9b::"] };
            prefixes.iter().map(move |prefix| format!("{prefix}{address}"))
        })
    }

    #[test]
    fn both_ends_of_every_special_range_are_refused() {
        let special = "0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255
            127.0.0.0 127.255.255.255 168.63.129.16 169.254.0.0 169.254.255.255 172.16.0.0
            172.31.255.255 192.0.0.0 192.0.0.255 192.0.2.0 192.0.2.255 192.88.99.0 192.88.99.255
            192.168.0.0 192.168.255.255 198.18.0.0 198.19.255.255 198.51.100.0 198.51.100.255
            203.0.113.0 203.0.113.255 224.0.0.0 255.255.255.255
            :: ::1 ::7f00:1 64:ff9b:1::1 100::1 1fff:ffff::1 2001::1 2001:1ff::1 2001:db8::1
            2002:7f00:1::1 3fff::1 3fff:fff::1 4000::1 fc00::1 fdff::1 fe80::1 fec0::1 ff02::1";
        for address in forms(special) {
            assert!(!permitted(&address, &[]), "{address}");
        }
    }

    #[test]
    fn their_neighbours_are_public() {
        let public = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255
            128.0.0.0 168.63.129.17 169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.0.1.0
            192.0.3.0 192.88.98.255 192.167.255.255 192.169.0.0 198.17.255.255 198.20.0.0
            198.51.101.0 198.126.0.1 203.0.112.255 223.255.255.255
            2000::1 2001:200::1 2001:db9::1 2003::1 3fff:1000::1";
        for address in forms(public) {
            assert!(permitted(&address, &[]), "{address}");
        }
    }

    #[test]
    fn an_allowed_range_opens_only_itself() {
        let allowed = ["10.1.2.3/16", "192.168.0.7", "fd00::/8"];
        for address in forms("10.1.0.0 10.1.255.255 192.168.0.7 fd12::1") {
            assert!(permitted(&address, &allowed), "{address}");
        }
        for address in forms("10.2.0.0 192.168.0.8 127.0.0.1 fc00::1") {
            assert!(!permitted(&address, &allowed), "{address}");
        }
        assert!(!permitted("::ffff:127.0.0.1", &["::/0"]));
    }

    #[test]
    fn a_range_must_be_numeric() {
        for text in ["", "localhost", "10.0.0.0/33", "10.0.0/8"] {
            assert!(text.parse::<AddressRange>().is_err(), "{text}");
        }
    }
}
