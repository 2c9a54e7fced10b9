package sidecar

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

// Options configures a Sidecar. The zero value imports all five patterns and exports nothing.
type Options struct {
	// ClientID identifies the session in which the broker keeps messages while the sidecar is offline.
	// The default is "mqttkube-sidecar". On the gateway, a dash and a random suffix are appended.
	ClientID string
	// Username and Password override those in the broker's address.
	Username string
	Password []byte
	// TLS is for an mqtts:// broker. If it is nil, the system's root certificates are trusted.
	TLS *tls.Config

	// Imports are the filters on the broker whose messages are forwarded to the bus.
	// The default is events/#, store/#, queues/#, commands/# and queries/#.
	Imports []string
	// Exports are the filters on the gateway, for events, store or queues, whose messages are
	// forwarded to the broker. A queue needs no $share prefix. No import may match an
	// exported queue, because the broker would count the sidecar as a consumer of it.
	Exports []string

	// Logger receives connection changes and dropped messages, asynchronously. The default is slog.Default.
	Logger *slog.Logger
}

var defaultImports = []string{"events/#", "store/#", "queues/#", "commands/#", "queries/#"}

// config is validated Options with the defaults applied.
type config struct {
	Options
	address string
	// staleFilters must be removed from the broker's session, which may have them from an earlier configuration.
	staleFilters []string
}

func newConfig(broker string, options Options) (config, error) {
	c := config{Options: options}
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.ClientID = cmp.Or(strings.TrimSpace(c.ClientID), "mqttkube-sidecar")
	if !props.Portable(c.ClientID) || strings.ContainsAny(c.ClientID, "/+#") {
		return c, fmt.Errorf("the client id %q must be printable text without /, + or #", c.ClientID)
	}
	if len(c.Imports) == 0 {
		c.Imports = defaultImports
	}
	c.Imports, c.Exports = normalizeFilters(c.Imports), normalizeFilters(c.Exports)
	c.staleFilters = slices.DeleteFunc(slices.Clone(defaultImports), func(f string) bool { return slices.Contains(c.Imports, f) })
	err := cmp.Or(c.parseAddress(broker), c.checkImports(), c.parseExports())
	return c, cmp.Or(err, checkDisjoint("imports", c.Imports), checkDisjoint("exports", c.Exports))
}

// parseAddress sets the address, TLS and credentials. Its errors never quote broker, which may contain a password.
func (c *config) parseAddress(broker string) error {
	broker = strings.TrimSpace(broker)
	if !strings.Contains(broker, "://") {
		broker = "mqtt://" + broker
	}
	u, err := url.Parse(broker)
	if err != nil || u.Hostname() == "" || strings.Trim(u.Path, "/")+u.RawQuery+u.Fragment != "" {
		return errors.New("the broker's address must be mqtt://host:port or mqtts://host:port")
	}
	port := cmp.Or(u.Port(), "1883")
	switch u.Scheme {
	case "mqtt", "tcp":
		if c.TLS != nil {
			return errors.New("TLS is configured, so the broker's address must start with mqtts://")
		}
	case "mqtts", "ssl", "tls":
		port = cmp.Or(u.Port(), "8883")
		c.TLS = cmp.Or(c.TLS, new(tls.Config))
	default:
		return fmt.Errorf("the broker's address must start with mqtt:// or mqtts://, not %s://", u.Scheme)
	}
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return errors.New("the broker's port must be from 1 to 65535")
	}
	c.address = net.JoinHostPort(u.Hostname(), port)
	c.Username = cmp.Or(c.Username, u.User.Username())
	if password, _ := u.User.Password(); len(c.Password) == 0 {
		c.Password = []byte(password)
	}
	return nil
}

// permissiveMapper validates filters without knowing the gateway's Mapper. It also accepts empty levels.
var permissiveMapper = topic.Mapper{Exact: true}

func (c *config) checkImports() error {
	for _, filter := range c.Imports {
		// Only a syntax error counts: the broker allows filters that the gateway does not, such as queues/#.
		if _, err := permissiveMapper.Subscribe(filter, 1); reason.Of(err) == reason.TopicFilterInvalid {
			return fmt.Errorf("import %q: %w", filter, err)
		}
	}
	return nil
}

// parseExports validates c.Exports. For each queue, it adds a $share prefix and extends c.staleFilters.
func (c *config) parseExports() error {
	for i, text := range c.Exports {
		if strings.HasPrefix(text, "queues/") {
			c.Exports[i] = "$share/sidecar/" + text
		}
		filter, err := permissiveMapper.Subscribe(c.Exports[i], 1)
		switch {
		case filter.Pattern > topic.Queues || strings.HasPrefix(text, "commands/") || strings.HasPrefix(text, "queries/"):
			return fmt.Errorf("export %q: only events, store and queues can be exported", text)
		case err != nil:
			return fmt.Errorf("export %q: %w", text, err)
		case filter.Pattern != topic.Queues:
			continue
		}
		// Mosquitto counts a No Local subscription as a subscriber of its own client's publish.
		queue := trimSharePrefix(text)
		if index := slices.IndexFunc(c.Imports, func(f string) bool { return filtersOverlap(f, queue) }); index >= 0 {
			return fmt.Errorf("the import %q also matches the exported queue %q, so the broker would count the sidecar as a consumer and "+
				"messages would be lost; list imports that exclude this queue, such as events/# and queues/incoming/#", c.Imports[index], queue)
		}
		c.staleFilters = append(c.staleFilters, listMatchingFilters(queue)...)
	}
	return nil
}

// normalizeFilters returns a copy of filters without surrounding spaces or duplicates.
func normalizeFilters(filters []string) (normalized []string) {
	for _, filter := range filters {
		if trimmed := strings.TrimSpace(filter); !slices.Contains(normalized, trimmed) {
			normalized = append(normalized, trimmed)
		}
	}
	return normalized
}

func checkDisjoint(optionName string, filters []string) error {
	for i, first := range filters {
		for _, second := range filters[i+1:] {
			if filtersOverlap(first, second) {
				return fmt.Errorf("the %s %q and %q overlap, so a message would be forwarded twice", optionName, first, second)
			}
		}
	}
	return nil
}

// trimSharePrefix removes $share/<group>/ from filter, if it has that prefix.
func trimSharePrefix(filter string) string {
	if rest, isShared := strings.CutPrefix(filter, "$share/"); isShared {
		_, filter, _ = strings.Cut(rest, "/")
	}
	return filter
}

// filtersOverlap reports whether some topic matches both filters.
func filtersOverlap(first, second string) bool {
	shorter, longer := strings.Split(trimSharePrefix(first), "/"), strings.Split(trimSharePrefix(second), "/")
	if len(shorter) > len(longer) {
		shorter, longer = longer, shorter
	}
	for i, level := range shorter {
		if level == "#" || longer[i] == "#" {
			return true
		}
		if level != longer[i] && level != "+" && longer[i] != "+" {
			return false
		}
	}
	return len(shorter) == len(longer) || longer[len(shorter)] == "#"
}

// listMatchingFilters returns the filters that match topicName, except those with a + after
// the eighth level. It is needed because MQTT has no way to list the filters of a session.
func listMatchingFilters(topicName string) (filters []string) {
	const maxWildcardDepth = 8
	prefixes := []string{""}
	for depth, level := range strings.Split(topicName, "/") {
		var nextPrefixes []string
		for _, prefix := range prefixes {
			filters = append(filters, prefix+"#")
			nextPrefixes = append(nextPrefixes, prefix+level+"/")
			if depth < maxWildcardDepth {
				nextPrefixes = append(nextPrefixes, prefix+"+/")
			}
		}
		prefixes = nextPrefixes
	}
	for _, prefix := range prefixes {
		filters = append(filters, prefix+"#", strings.TrimSuffix(prefix, "/"))
	}
	return filters
}
