package main

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/alecthomas/kong"
)

var (
	settingPrefix = regexp.MustCompile(`^(MQTTKUBE|CONNECTORSMQTT)_`)
	// serviceLink matches the NAME=value entries that Kubernetes sets in every pod for each service.
	serviceLink = regexp.MustCompile(`^\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)`)
)

// unsetServiceLinks prevents a Kubernetes service named mqttkube-http, for example, from setting MQTTKUBE_HTTP_PORT.
func unsetServiceLinks() {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); settingPrefix.MatchString(name) && serviceLink.MatchString(entry) {
			_ = os.Unsetenv(name) // fails only for a name that cannot have been set
		}
	}
}

// checkEnvironment returns an error for each unknown variable that has a settingPrefix or is within two edits of a
// known one. Ignoring a misspelled MQTTKUBE_POLICY_FILE would allow all access.
func checkEnvironment(app *kong.Application) error {
	var errs []error
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		normalized := strings.ToUpper(strings.Trim(name, "\ufeff \t"))
		nearest, distance := findNearestVariable(app, normalized)
		switch {
		case name == nearest, strings.HasPrefix(name, "MQTTKUBE_TEST_"):
		case distance <= 2:
			errs = append(errs, fmt.Errorf("unknown environment variable %q; did you mean %s?", name, nearest))
		case settingPrefix.MatchString(normalized):
			errs = append(errs, fmt.Errorf("unknown environment variable %q; unset it, or see mqttkube --help", name))
		}
	}
	return errors.Join(errs...)
}

// findNearestVariable returns the variable of any command that has the smallest edit distance from name.
// A settingPrefix followed by the name of a flag, such as MQTTKUBE_PORT, has distance 1 from that flag's variable.
func findNearestVariable(app *kong.Application, name string) (nearest string, minDistance int) {
	nameAsFlag := strings.ToLower(strings.ReplaceAll(settingPrefix.ReplaceAllString(name, "--"), "_", "-"))
	for _, command := range app.Children {
		for _, flag := range command.Flags {
			for _, variable := range flag.Envs {
				distance := levenshtein.ComputeDistance(name, variable)
				if nameAsFlag == "--"+flag.Name {
					distance = min(distance, 1)
				}
				if nearest == "" || distance < minDistance {
					nearest, minDistance = variable, distance
				}
			}
		}
	}
	return nearest, minDistance
}
