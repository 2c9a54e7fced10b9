package sidecar_test

import (
	"crypto/tls"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/mqttkube/bridge/internal/testutil/rapidtest"
	"github.com/mqttkube/bridge/mqttkube/shim/sidecar"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestNewReportsTheInvalidOption(t *testing.T) {
	for _, c := range []struct {
		broker   string
		options  sidecar.Options
		expected string
	}{
		{" MQTT://localhost/ ", sidecar.Options{Imports: []string{" queues/+/in ", "queues/+/in", "$share/g/store/#"}}, ""},
		{"localhost:1883", sidecar.Options{Exports: []string{"events/#", "store/log"}}, ""},
		{"mqtts://[::1]", sidecar.Options{Imports: []string{"events/#"}, Exports: []string{"queues/a", "$share/g/queues/b"}}, ""},
		{"", sidecar.Options{}, "mqtt://host:port"},
		{"mqtt://me:s3cret@host:port", sidecar.Options{}, "mqtt://host:port"},
		{"mqtt://host:70000", sidecar.Options{}, "port must be"},
		{"ws://host", sidecar.Options{}, "not ws://"},
		{"mqtt://host", sidecar.Options{TLS: new(tls.Config)}, "mqtts://"},
		{"host", sidecar.Options{ClientID: "a+b"}, "client id"},
		{"host", sidecar.Options{Imports: []string{"events/#/a"}}, `import "events/#/a"`},
		{"host", sidecar.Options{Imports: []string{"events/#", "+/a"}}, "overlap"},
		{"host", sidecar.Options{Exports: []string{"events/a/#", "events/a"}}, "overlap"},
		{"host", sidecar.Options{Exports: []string{"store/#"}}, `export "store/#"`},
		{"host", sidecar.Options{Exports: []string{"commands/a"}}, "only events, store and queues"},
		{"host", sidecar.Options{Exports: []string{"$serve/queries/a"}}, "only events, store and queues"},
		{"host", sidecar.Options{Exports: []string{"$share/g/queues/out"}}, `"queues/#" also matches the exported queue "queues/out"`},
	} {
		_, err := sidecar.New(nil, c.broker, c.options)
		if (err == nil) != (c.expected == "") ||
			err != nil && (!strings.Contains(err.Error(), c.expected) || strings.Contains(err.Error(), "s3cret")) {
			t.Errorf("%q with %+v returned %v, expected %q", c.broker, c.options, err, c.expected)
		}
	}
}

func TestImportsOverlapExactlyIfATopicMatchesBoth(t *testing.T) {
	names := []string{"a", "b"}
	for i := 0; strings.Count(names[i], "/") < 3; i++ {
		names = append(names, names[i]+"/a", names[i]+"/b")
	}
	filters := rapid.StringMatching(`([ab+]/){0,3}[ab+#]`)
	rapidtest.Check(t, func(t *rapid.T) {
		first, second := filters.Draw(t, "first"), filters.Draw(t, "second")
		overlap := false
		for _, name := range names {
			overlap = overlap || first != second && topic.Match(first, name) && topic.Match(second, name)
		}
		if _, err := sidecar.New(nil, "host", sidecar.Options{Imports: []string{first, second}}); (err != nil) != overlap {
			t.Fatalf("got %v, expected an error: %v", err, overlap)
		}
	})
}

func FuzzNew(f *testing.F) {
	f.Add("mqtts://me:pw@host:1", "$share/g/events/#", "queues/a/b")
	f.Fuzz(func(t *testing.T, broker, imported, exported string) {
		instance, err := sidecar.New(nil, broker, sidecar.Options{Imports: []string{imported}, Exports: []string{exported}})
		if (instance == nil) == (err == nil) {
			t.Fatalf("got %v and %v", instance, err)
		}
	})
}
