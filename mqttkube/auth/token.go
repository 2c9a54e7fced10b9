package auth

import (
	"bytes"
	"errors"

	"github.com/golang-jwt/jwt/v5"

	"github.com/mqttkube/bridge/mqttkube/reason"
	"github.com/mqttkube/bridge/mqttkube/shim"
)

// These replace the parser's errors, which quote parts of the token.
var (
	errNoToken        = reason.New(reason.BadCredentials, "send a token (JWT) as the password")
	errMalformedToken = reason.New(reason.BadCredentials, "the password is not a well-formed token (JWT)")
	errSignature      = reason.New(reason.BadCredentials, "the token is not signed with this server's key and algorithm")
	errExpired        = reason.New(reason.BadCredentials, "the token has expired")
	errNotYetValid    = reason.New(reason.BadCredentials, "the token is not valid yet")
	errSubject        = reason.New(reason.BadCredentials, "the client id must be the token's sub claim")
)

// tokenVerifier accepts the tokens that are signed with one key and one algorithm.
type tokenVerifier struct {
	parser *jwt.Parser
	getKey jwt.Keyfunc
}

type tokenClaims struct {
	jwt.RegisteredClaims
	// Subject distinguishes an empty sub, which allows no client id, from an absent one, which allows all.
	Subject *string `json:"sub"`
}

func (v *tokenVerifier) verifyToken(token []byte, clientID string) (identity shim.Identity, err error) {
	token = bytes.TrimSpace(token)
	if len(token) == 0 {
		return identity, errNoToken
	}
	var claims tokenClaims
	switch _, err := v.parser.ParseWithClaims(string(token), &claims, v.getKey); {
	case errors.Is(err, jwt.ErrTokenMalformed):
		return identity, errMalformedToken
	case errors.Is(err, jwt.ErrTokenExpired):
		return identity, errExpired
	case errors.Is(err, jwt.ErrTokenNotValidYet):
		return identity, errNotYetValid
	case err != nil:
		return identity, errSignature
	}
	if claims.Subject != nil {
		if *claims.Subject != clientID || clientID == "" {
			return identity, errSubject
		}
		identity.Subject = clientID
	}
	if claims.ExpiresAt != nil {
		identity.Expires = claims.ExpiresAt.Time
	}
	return identity, nil
}
