use super::record::Name;
use super::*;
use crate::rules::Size;

/// Users have records stored in this form, under these IDs.
#[test]
fn the_stored_form_of_a_record_is_pinned() {
    let record = Record {
        id: ClientId::of(b"tenant", b"acme"),
        name: Name {
            key: "tenant".into(),
            value: Some("acme".into()),
        },
        terms: Arc::new(Terms {
            plan: Some("pro".into()),
            sizes: vec![
                OwnSize::new("a".into(), Size::Hits(7), Some(9)),
                OwnSize::new("b".into(), Size::Unlimited, None),
            ],
            blocked: true,
            blocked_until: Some(1),
            billing_day: Some(31),
            billing_day_changed: Some(2),
            note: Some("n".into()),
            grants: vec![Grant {
                id: "g".into(),
                limit: "a".into(),
                scope: 3,
                hits: 4,
                until: 5,
                remembered_until: 6,
                ..Grant::default()
            }],
            ..Terms::default()
        }),
    };
    let stored: &[u8] = b"\x01\x0a\x0e\x0a\x06tenant\x12\x04acme\x12\x35\x0a\x03pro\x12\x07\x0a\x01a\x10\x07\x18\x09\x12\x03\x0a\x01b\
        \x18\x01\x20\x01\x28\x1f\x30\x02\x3a\x01n\x42\x15\x0a\x01g\x12\x01a\x19\x03\0\0\0\0\0\0\0\x20\x04\x28\x05\x30\x06";
    assert_eq!(Item::from(record.clone()).encode(), stored);
    assert_eq!(
        Item::decode(record.id, stored).unwrap().record().as_ref(),
        Some(&record)
    );
    assert_eq!(
        (record.id.to_string(), scope_of([record.id].into_iter())),
        (
            "a533459ba6711130fbd1015a2a809d7c".to_owned(),
            1272191750122201644
        )
    );
}

#[test]
fn an_id_is_read_as_it_is_shown() {
    let id = ClientId::of(b"a", b"bc");
    assert_eq!(ClientId::parse(id.to_string().as_bytes()), Some(id));
    assert_ne!(id, ClientId::of(b"ab", b"c"));
    assert_eq!(
        ClientId::parse(format!("+{}", "1".repeat(31)).as_bytes()),
        None
    );
}
