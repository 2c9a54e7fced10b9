package native

import (
	"cmp"
	"errors"
	"strings"
	"time"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	// maxNameBytes bounds a client id and a group name.
	maxNameBytes = 1024
	// maxCachedIdentities bounds the client ids whose identity one call caches.
	maxCachedIdentities = 256
)

// anonymousIdentity stands for every client if neither Options.Authenticate nor Options.Authorize is set.
var anonymousIdentity = &shim.Identity{}

// Authenticate checks that the call's credentials are valid for clientID, and logs a failure.
func (c *Call) Authenticate(clientID string) error {
	_, err := c.resolveIdentity(clientID)
	if err != nil {
		c.logRefusal(err, clientID)
	}
	return err
}

// Authorize authenticates the client, validates the channel and applies the policy. It logs
// a refused client. It ignores access.Identity, and gives the policy the identity of access.ClientID.
func (c *Call) Authorize(access shim.Access) error {
	err := c.checkAccess(access)
	if errors.Is(err, errDenied) {
		c.logRefusal(err, access.ClientID, "pattern", access.Pattern.String(), "channel", access.Channel)
	} else if IsUnauthenticated(err) {
		c.logRefusal(err, access.ClientID)
	}
	return err
}

// LookupIdentity returns the identity of clientID, which must be the client that was last authenticated or authorized.
func (c *Call) LookupIdentity(clientID string) *shim.Identity {
	return cmp.Or(c.identities[clientID], anonymousIdentity)
}

// PolicyAllows applies only the policy to access, whose Identity must be set. It may be called from any goroutine.
func (c *Call) PolicyAllows(access shim.Access) bool {
	return c.service.options.Authorize == nil || c.service.options.Authorize(access)
}

func (c *Call) logRefusal(err error, clientID string, attributes ...any) {
	c.service.log.Warn("grpc.refused", append(attributes, "client", clientID[:min(len(clientID), maxNameBytes)],
		"remote_addr", c.transport.ClientInfo(c.Context).RemoteAddr, "error", err)...)
}

func (c *Call) checkAccess(access shim.Access) error {
	identity, err := c.resolveIdentity(access.ClientID)
	if err != nil {
		return err
	}
	access.Identity = identity
	if access.ClientID == "" {
		return ErrEmptyClientID
	}
	if err := validateChannel(access); err != nil {
		return err
	}
	if !c.PolicyAllows(access) {
		return errDenied
	}
	// Only gateways may use the retained-message channel or publish presence events. Any
	// client can claim to be one, so only the policy stops a malicious client. Retained
	// messages are events, so permission for the store alone is not enough.
	isRetained := access.Pattern == topic.Store && access.Channel == backend.RetainChannel
	isPresence := access.Pattern == topic.Events && access.Write && access.Channel == c.service.options.PresenceChannel
	access.Pattern = topic.Events
	if (isRetained || isPresence) && (!c.transport.IsGateway(c.Context) || !c.PolicyAllows(access)) {
		return errDenied
	}
	return nil
}

// resolveIdentity authenticates clientID once, and returns its identity, which is never modified afterwards.
func (c *Call) resolveIdentity(clientID string) (*shim.Identity, error) {
	if len(clientID) > maxNameBytes {
		return nil, errNameTooLong
	}
	if c.service.options.Authenticate == nil && c.service.options.Authorize == nil {
		return anonymousIdentity, nil
	}
	if cached := c.identities[clientID]; cached != nil {
		return cached, nil
	}
	identity, err := c.verifyCredentials(clientID)
	if err != nil {
		return nil, err
	}
	identity.ClientID = clientID
	if c.identities == nil || len(c.identities) >= maxCachedIdentities {
		c.identities = map[string]*shim.Identity{}
	}
	c.identities[clientID] = new(identity)
	return c.identities[clientID], nil
}

// verifyCredentials calls Options.Authenticate, and schedules the cancellation of the call for when the identity expires.
func (c *Call) verifyCredentials(clientID string) (shim.Identity, error) {
	if c.service.options.Authenticate == nil {
		return shim.Identity{}, nil
	}
	client := c.transport.ClientInfo(c.Context)
	client.ID = clientID
	identity, err := c.service.options.Authenticate(c.Context, client)
	if err != nil {
		if reason.Of(err) == reason.Unspecified { // the text of such an error is not meant for clients
			return identity, errAuthentication
		}
		return identity, NewError(errAuthentication.Code, errAuthentication.Text+": "+reason.Text(err))
	}
	if !identity.Expires.IsZero() && (c.expiryTimer == nil || identity.Expires.Before(c.expiresAt)) {
		if !time.Now().Before(identity.Expires) {
			return identity, errTokenExpired
		}
		if c.expiryTimer != nil {
			c.expiryTimer.Stop()
		}
		c.expiresAt = identity.Expires
		c.expiryTimer = time.AfterFunc(time.Until(c.expiresAt), func() { c.Cancel(errTokenExpired) })
	}
	return identity, nil
}

// validateChannel refuses the channels that the bus would refuse, with KubeMQ's error numbers.
func validateChannel(access shim.Access) error {
	check := topic.CheckChannelFilter
	if access.Write {
		check = topic.CheckChannel
	}
	err := check(access.Pattern, access.Channel)
	number := 102
	switch {
	case err == nil:
		return nil
	case access.Pattern == topic.Queues:
		number = 120
	case strings.Contains(access.Channel, " "):
		number = 108
	case strings.HasSuffix(access.Channel, "."):
		number = 119
	case strings.ContainsAny(access.Channel, "*>"):
		number = 107
	}
	return NewNumberedError(number, "invalid channel: "+reason.Text(err))
}
