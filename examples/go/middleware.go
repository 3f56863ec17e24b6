package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"time"
)

// RateLimit is net/http middleware that asks Headgate before each request.
type RateLimit struct {
	Client   *http.Client
	Server   string // Headgate's address, such as http://127.0.0.1:8080.
	Token    string // The caller's token, if Headgate asks for one.
	Domain   string
	Entries  func(*http.Request) []Entry      // The descriptor for a request.
	Also     func(*http.Request) []Descriptor // Any more descriptors, which are checked in the same call.
	FailOpen bool                             // While Headgate is down, true serves without a limit and false answers 503.
	Estimate uint32                           // The cost that is reserved before the handler runs.
	Deadline time.Duration                    // The longest wait for each call to Headgate.
}

// Entry is one step of a descriptor, such as tenant=acme.
type Entry struct {
	Key   string `json:"key"`
	Value string `json:"value"`
}

// Descriptor is one path down the rules.
type Descriptor struct {
	Entries []Entry `json:"entries"`
	Cost    *uint32 `json:"cost,omitempty"` // Without one, it is charged the estimate and then the true cost.
}

// Fixed makes a descriptor's own cost, which SetCost does not change.
func Fixed(cost uint32) *uint32 { return &cost }

type answer struct {
	Allowed     *bool  `json:"allowed"`
	Reservation string `json:"reservation"`
	Message     string `json:"message"`
}

type costKey struct{}

// SetCost reports a request's true cost. If the handler does not call it, the estimate stands.
func SetCost(r *http.Request, cost uint32) {
	if reported, ok := r.Context().Value(costKey{}).(*uint32); ok {
		*reported = cost
	}
}

// Wrap runs next only for the requests that may go ahead.
func (l RateLimit) Wrap(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		status, reservation := l.reserve(r, w.Header())
		if status != http.StatusOK {
			w.WriteHeader(status)
			return
		}
		cost := l.Estimate
		if reservation != "" {
			// A deferred call also runs if the handler panics.
			defer func() { l.settle(reservation, cost) }()
		}
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), costKey{}, &cost)))
	})
}

// reserve adds the limit's headers, and returns the status for the client and any reservation.
func (l RateLimit) reserve(r *http.Request, headers http.Header) (int, string) {
	descriptors := []Descriptor{{Entries: l.Entries(r)}}
	if l.Also != nil {
		descriptors = append(descriptors, l.Also(r)...)
	}
	request := map[string]any{"domain": l.Domain, "descriptors": descriptors, "cost": l.Estimate, "reserve": true}
	var body answer
	reply, err := l.post("/v1/check", request, &body)
	if err != nil {
		slog.Warn("Headgate is down", "error", err)
		if l.FailOpen {
			return http.StatusOK, ""
		}
		return http.StatusServiceUnavailable, ""
	}
	if body.Allowed == nil {
		// A wrong token or a bad request is no outage, so it must not turn the limits off.
		slog.Error("Headgate rejected the call", "error", body.Message)
		return http.StatusInternalServerError, ""
	}
	for _, name := range []string{"Retry-After", "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"} {
		if value := reply.Header.Get(name); value != "" {
			headers.Set(name, value)
		}
	}
	return reply.StatusCode, body.Reservation
}

func (l RateLimit) settle(reservation string, cost uint32) {
	var body answer
	reply, err := l.post("/v1/settle", map[string]any{"reservation": reservation, "cost": cost}, &body)
	if err != nil || reply.StatusCode != http.StatusOK {
		slog.Warn("The reservation was not settled, and will time out", "error", err, "message", body.Message)
	}
}

func (l RateLimit) post(path string, message any, body *answer) (*http.Response, error) {
	// This is not the request's context, or a client that hangs up would look like an outage.
	ctx, cancel := context.WithTimeout(context.Background(), l.Deadline)
	defer cancel()
	encoded, err := json.Marshal(message)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, l.Server+path, bytes.NewReader(encoded))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	if l.Token != "" {
		request.Header.Set("Authorization", "Bearer "+l.Token)
	}
	reply, err := l.Client.Do(request)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	err = json.NewDecoder(reply.Body).Decode(body)
	if reply.StatusCode >= 500 {
		return nil, fmt.Errorf("%s: %s", reply.Status, body.Message)
	}
	return reply, err
}
